"""A real Dask scheduler and workers on loopback."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from support.projects import users_environment, wait_until

DASK = [sys.executable, "-m", "dask"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        notice = folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", notice)
        wait_until(lambda: notice.exists() and notice.read_text().rstrip().endswith("}"))
        self.address = json.loads(notice.read_text())["address"]

    def add_worker(self, machine, *options):
        options = ["--no-nanny", "--nthreads", "2", "--local-directory", self._folder, *options]
        worker = self._start("worker", self.address, *options, GRADMARK_MACHINE=machine)
        wait_until(lambda: "Registered to" in worker.log.read_text())
        return worker

    def _start(self, *arguments, **environment):
        log = self._folder / f"{environment.get('GRADMARK_MACHINE', 'scheduler')}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*DASK, *map(str, arguments), *LOOPBACK],
                cwd=self._folder,
                env=users_environment() | {"TMPDIR": str(self._folder)} | environment,
                stdout=file,
                stderr=file,
            )
        process.log = log
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


@contextmanager
def cluster(folder):
    folder.mkdir()
    with ExitStack() as stack:
        yield Cluster(folder, stack)
