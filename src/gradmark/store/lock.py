"""Keeps two processes from changing one store's alerts at once."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from gradmark.model.errors import GradmarkError, Warn
from gradmark.system.files import writing


@contextmanager
def lock_store(store: Path, warn: Warn) -> Iterator[None]:
    """The system releases the lock if this process is killed."""
    lock = FileLock(store / ".nightly.lock")
    with writing(store):
        store.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            warn(f"waiting for another nightly on {store}")
            lock.acquire()
        except OSError as error:
            if error.errno != errno.ENOLCK:
                raise
            raise GradmarkError(
                f"cannot lock {lock.lock_file}: {error.strerror}. On NFS, start the lock service "
                "(rpc.statd) or mount with NFS 4; or keep the store on a local disk, and merge it"
            ) from None
    try:
        yield
    finally:
        lock.release()
