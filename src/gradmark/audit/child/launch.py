"""Runs a script as `python` would, with a recorder that starts once the script imports torch.

Nothing here imports torch sooner, since a script may first set variables that torch reads.
"""

import importlib.util
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from gradmark.audit.protocol import Launch, Recording
from gradmark.system.processes import die_with_parent


class _AfterImport:
    """An import finder that calls back when one module has been executed."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback, self._is_searching = name, callback, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        spec = importlib.util.find_spec(name)
        self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._callback()

            spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec


class _Launcher:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._launch: Launch = connection.recv()
        self._stop: Callable[[str | None], NoReturn] = self._stop_without_torch

    def run(self) -> NoReturn:
        own_pid = os.getpid()
        sys.meta_path.insert(0, _AfterImport("torch", self._start_recording))
        # The command's way to say that time is up. Schedulers and scripts use the usual signals.
        signal.signal(signal.SIGVTALRM, lambda *_: self._stop(None))
        failure = self._run_script()
        if os.getpid() != own_pid:  # a process that the script forked has run to its end
            os._exit(1 if failure else 0)
        self._stop(failure)

    def _run_script(self) -> str | None:
        script = self._launch.script
        sys.argv = [script, *self._launch.arguments]
        try:
            if self._launch.is_module:
                sys.path.insert(0, str(Path.cwd()))
                runpy.run_module(script, run_name="__main__", alter_sys=True)
            else:
                sys.path.insert(0, str(Path(script).resolve().parent))
                runpy.run_path(script, run_name="__main__")
        except SystemExit as leaving:
            return f"exited with {leaving.code!r}" if leaving.code else None
        except BaseException as error:
            report = traceback.TracebackException.from_exception(error)
            ours = (str(Path(__file__).parents[2]), "<frozen runpy>")
            report.stack[:] = [x for x in report.stack if not x.filename.startswith(ours)]
            if report.stack or isinstance(error, SyntaxError):
                print(*report.format(), sep="", end="", file=sys.stderr)
            return f"raised {type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")
        return None

    def _start_recording(self) -> None:
        from gradmark.audit.child.session import Session

        self._stop = Session(self._launch, self._connection).stop

    def _stop_without_torch(self, failure: str | None) -> NoReturn:
        sys.stdout.flush()
        self._connection.send(Recording(has_stopped=True, failure=failure))
        os._exit(0)


if __name__ == "__main__":
    die_with_parent()
    os.set_inheritable(int(sys.argv[1]), False)
    _Launcher(Connection(int(sys.argv[1]))).run()
