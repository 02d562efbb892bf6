"""A worker's main loop: it answers requests until it is killed."""

import faulthandler
import os
import sys
from multiprocessing.connection import Connection

from gradmark.system.processes import volunteer_for_oom_kill
from gradmark.workers.child.handlers import WorkerState, handle
from gradmark.workers.protocol import PRELOADABLE, CaseError, Reply
from gradmark.workers.requests import Request


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    # A process that the op forks must neither answer for this one nor hide its death.
    os.register_at_fork(after_in_child=connection.close)
    volunteer_for_oom_kill()
    faulthandler.enable(all_threads=False)
    state = WorkerState()
    while True:
        request: Request[object] = connection.recv()
        try:
            result = handle(state, request)
        except BaseException as error:  # an op may call sys.exit
            result = CaseError.of(error)
        if connection.closed:  # this is a process that the op forked, and it has come back here
            os._exit(0)
        connection.send(Reply(result, tuple(name for name in PRELOADABLE if name in sys.modules)))
