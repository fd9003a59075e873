"""A file that a run holds open, and writes only while its path still leads to what the run left there."""

import fcntl
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from forerun.errors import ForerunError
from forerun.tools.batch.lines import digest


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ForerunError(
            f"Cannot write {error.filename or path} ({error.strerror}); mend that, and run the command again."
        ) from error


class HeldFile:
    """Its lock ends with the process. A file that it created and that stays empty is removed again."""

    def __init__(self, path: Path, mode: int = 0o666) -> None:
        self.path = path
        self._created = not os.path.lexists(path)
        with writing(path):
            self._file = self._locked(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, mode))
        self.size = os.fstat(self._file.fileno()).st_size

    @property
    def mode(self) -> int:
        return stat.S_IMODE(os.fstat(self._file.fileno()).st_mode)

    def check(self) -> None:
        if what := self._change():
            raise ForerunError(
                f"{self.path} was {what} during the run; put it back and run the command again, "
                "or give another -o."
            )

    def append(self, data: bytes) -> None:
        with writing(self.path):
            rest = memoryview(data)
            while rest:
                written = self._file.write(rest)
                self.size, rest = self.size + written, rest[written:]

    def cut(self, size: int) -> None:
        if size < self.size:
            with writing(self.path):
                self.size = self._file.truncate(size)
            self.sync()

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self._file)

    @contextmanager
    def replacement(self) -> Iterator[BinaryIO]:
        """What is written to it takes the file's place at the end, whole or not at all."""
        real = self.path.resolve()
        # The name is fixed, so that the next run clears away what a kill has left.
        spare = real.with_name(f".forerun-{digest(os.fsencode(real.name))}.tmp")
        with writing(self.path):
            spare.unlink(missing_ok=True)
            file = self._locked(os.open(spare, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600))
            try:
                spare.chmod(self.mode)
                with open(file.fileno(), "ab", closefd=False) as buffered:
                    yield buffered
                os.fsync(file)
                self.check()
                spare.replace(real)
                self._file, file = file, self._file
                self.size = os.fstat(self._file.fileno()).st_size
                _sync_folder(real.parent)
            finally:
                file.close()
                spare.unlink(missing_ok=True)

    def close(self) -> None:
        with writing(self.path), self._file:
            if self._created and not self.size and not self._change():
                self.path.unlink()

    def _locked(self, descriptor: int) -> io.FileIO:
        file = io.FileIO(descriptor, "a")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            file.close()
            raise ForerunError(
                f"Another run is writing {self.path}; wait for it, or give another -o."
            ) from error
        return file

    def _change(self) -> str | None:
        if not self.path.exists():
            return "deleted or moved"
        found = self.path.stat()
        if not os.path.samestat(found, os.fstat(self._file.fileno())):
            return "replaced"
        return "changed by another program" if found.st_size != self.size else None


def _sync_folder(folder: Path) -> None:
    """Or a power cut might keep a later renaming and lose this one."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
