"""A compiled library that is built again when any header that the compiler read has changed."""

import hashlib
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from gradmark.model.errors import BuildError
from gradmark.system.files import write_whole

Header = tuple[int | None, str]  # one of the folders and a path within it, or None and a whole path


@dataclass(frozen=True)
class CachedBuild:
    stem: Path  # in the cache; its name hashes all that is known before the compiler has run
    covered: Sequence[Path]  # the files and folders whose contents that hash stands for
    folders: Sequence[Path]  # those that lie elsewhere in another copy of the project

    def library(self) -> Path | None:
        with suppress(OSError, ValueError, IndexError):
            library = self._library_for(json.loads(self._header_list.read_bytes()))
            return library if library.exists() else None
        return None

    def run(self, command: Sequence[str], name: str) -> Path:
        """Build aside, then rename. The system releases the lock if this process is killed."""
        cache = self.stem.parent
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(self.stem.with_suffix(".lock")):
                return self.library() or self._compile(command, name)
        except OSError as error:
            raise BuildError(
                f"extension {name}: cannot build in {cache} ({error.strerror}); "
                "set GRADMARK_CACHE to a writable folder"
            ) from None

    @property
    def _header_list(self) -> Path:
        return self.stem.with_suffix(".headers")

    def _compile(self, command: Sequence[str], name: str) -> Path:
        with tempfile.TemporaryDirectory(dir=self.stem.parent, prefix="building-") as folder:
            built = Path(folder) / f"{name}.so"
            # To stdout, since a file would keep only the last source's headers.
            arguments = [*command, "-MD", "-MT", "library", "-MF", "-", "-o", str(built)]
            done = subprocess.run(
                arguments, capture_output=True, text=True, errors="surrogateescape"
            )
            if done.returncode:
                raise BuildError(f"extension {name} did not compile:\n{done.stderr.strip()}")
            read = {Path(each).resolve() for each in _prerequisites(done.stdout)}
            others = (
                x
                for x in sorted(read)
                if x.is_file() and not any(map(x.is_relative_to, self.covered))
            )
            headers = list(map(self._located, others))
            library = built.replace(self._library_for(headers))
        write_whole(self._header_list, json.dumps(headers).encode())
        return library

    def _located(self, header: Path) -> Header:
        for index, folder in enumerate(each.resolve() for each in self.folders):
            if header.is_relative_to(folder):
                return index, str(header.relative_to(folder))
        return None, str(header)

    def _library_for(self, headers: Sequence[Header]) -> Path:
        digest = hashlib.sha256()
        for index, path in headers:
            file = Path(path) if index is None else self.folders[index] / path
            digest.update(hashlib.sha256(file.read_bytes()).digest())
        return self.stem.with_name(f"{self.stem.name}-{digest.hexdigest()[:10]}.so")


def _prerequisites(rules: str) -> Iterator[str]:
    """The words of make's rules, in which a space or a # is escaped and a $ is doubled."""
    for word in re.findall(r"(?:\\[ #]|\S)+", rules):
        yield re.sub(r"\\([ #])", r"\1", word).replace("$$", "$")
