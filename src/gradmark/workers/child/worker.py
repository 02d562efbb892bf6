"""A worker's side: makes one job, and calls its methods until told to stop."""

import faulthandler
import os
import pkgutil
import sys
from multiprocessing.connection import Connection

from gradmark.system.processes import volunteer_for_oom_kill
from gradmark.workers.protocol import PRELOADABLE, CaseError, Reply, Request


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    # A process that the op forks must neither answer for this one nor hide its death.
    os.register_at_fork(after_in_child=connection.close)
    volunteer_for_oom_kill()
    faulthandler.enable(all_threads=False)
    job = None
    while True:
        request: Request = connection.recv()
        try:
            if job is None:
                job, value = pkgutil.resolve_name(request.name)(*request.arguments), None
            else:
                value = getattr(job, request.name)(*request.arguments)
        except BaseException as error:  # an op may call sys.exit
            value = CaseError.of(error)
        if connection.closed:  # this is a process that the op forked, and it has come back here
            os._exit(0)
        connection.send(Reply(value, tuple(name for name in PRELOADABLE if name in sys.modules)))
