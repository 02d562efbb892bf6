"""Records until the script is to stop, and then turns its process into a source of workers.

The workers are forks of the stopped script, so they have its functions, globals and extensions as
they are, with nothing to import or to pickle.
"""

import gc
import io
import os
import signal
import threading
import traceback
import warnings
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

import psutil
import torch

from gradmark.audit.child import hooks
from gradmark.audit.child.recorder import Recorder
from gradmark.audit.protocol import Launch
from gradmark.workers.fork_requests import Forked


class Session:
    def __init__(self, launch: Launch, connection: Connection) -> None:
        self._connection = connection
        self._recorder = Recorder(launch, connection.send, lambda: self.stop(None))
        self._stopping = threading.Lock()
        hooks.install(self._recorder)
        os.register_at_fork(after_in_child=self._recorder.switch_off)

    def stop(self, failure: str | None) -> NoReturn:
        """It never unwinds the script, whose `finally` might overwrite a checkpoint."""
        self._recorder.switch_off()
        if self._stopping.acquire(blocking=False):
            _end_data_loaders()
            _flush_files()
            # A new thread has none of the script's modes, nor its OpenMP pool, which a fork breaks.
            threading.Thread(target=self._serve, args=[failure]).start()
        while True:
            with suppress(BaseException):  # such as a data loader's complaint about its workers
                threading.Event().wait()

    def _serve(self, failure: str | None) -> None:
        try:
            from gradmark.audit.child import jobs
            from gradmark.workers.child import fork_server, worker

            warnings.simplefilter("ignore")
            jobs.prepare(self._recorder)
            # With an accelerator, autograd has started threads that a fork would lack.
            can_fork = not torch.accelerator.is_available()
            last = replace(self._recorder.summary(), has_stopped=True, failure=failure)
            self._connection.send(replace(last, can_fork=can_fork))
            if can_fork:
                gc.freeze()  # or each worker's collections would go over all that the script holds
                fork_server.serve_forks(self._connection)
            self._connection.recv()
            channel, errors = recv_handle(self._connection), recv_handle(self._connection)
            self._connection.send(Forked(os.getpid()))
            os.dup2(errors, 2)
            worker.serve(channel)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _end_data_loaders() -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    children = psutil.Process().children(recursive=True)
    # The resource tracker ignores this signal, and frees their shared memory when all have gone.
    for child in children:
        with suppress(psutil.Error):
            child.terminate()


def _flush_files() -> None:
    for each in gc.get_objects():
        if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter):
            with suppress(OSError, ValueError, RuntimeError):
                each.flush()
