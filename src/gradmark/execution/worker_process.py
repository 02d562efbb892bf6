"""A worker's side: makes one job, and calls its methods until told to stop."""

import faulthandler
import os
import pkgutil
import sys
from multiprocessing.connection import Connection

from gradmark.execution.protocol import PRELOADABLE, CaseError, Reply, Request
from gradmark.execution.system import volunteer_for_oom_kill
from gradmark.vocabulary.errors import UnavailableError, describe_exception
from gradmark.vocabulary.records import Status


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
        except CaseError as error:
            value = error
        except UnavailableError as error:
            value = CaseError(Status.SKIPPED, str(error))
        except BaseException as error:  # an op may call sys.exit
            value = CaseError(Status.ERROR, describe_exception(error))
        connection.send(Reply(value, tuple(name for name in PRELOADABLE if name in sys.modules)))
