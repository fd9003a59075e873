"""The output, and the job file beside it that makes it safe to go on with.

The job file's first line is the job's identity, and each later line tells of one record. That line is
on the disk before its record is written, so after any kill the output is a prefix of what it tells of.
"""

import fcntl
import io
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from forerun.errors import ForerunError
from forerun.tools.batch.identity import Identity, Target
from forerun.tools.batch.lines import Place, digest, read_lines
from forerun.tools.batch.records import Record

FORMAT = 1
_OPENING = b'{"forerun_batch":'
_OTHERWISE = "give another -o, or delete it to start over"


class Output:
    """Made by `open_output`. `done` and `failed` count the records of earlier runs too."""

    def __init__(self, path: Path, records: io.FileIO, source: Path) -> None:
        self.done = self.failed = 0
        self._path, self._records, self._source = path, records, source
        self._job_path = _job_path(path)
        self._header = b""  # if it is still to be written

    def resume(self, identity: Identity) -> Place | None:
        """The first line that has no record, if there is one. A refusal changes no file."""
        lines = read_lines(self._source)
        records_end = job_end = 0
        with ExitStack() as stack:
            records = stack.enter_context(self._path.open("rb"))
            if records.peek(1):
                if not self._job_path.is_file():
                    raise ForerunError(
                        f"{self._path} exists, but has no {self._job_path.name} to resume by; {_OTHERWISE}."
                    )
                job = stack.enter_context(self._job_path.open("rb"))
                stored = self._read_header(job)
                for record in records:
                    asked, failed = self._read_entry(job, record)
                    if not record.endswith(b"\n"):
                        break
                    if not self.done and (difference := identity.difference(stored)):
                        raise ForerunError(f"{self._path} was made {difference}, or another -o.")
                    line = next(lines, None)
                    if line is None or line.digest != asked:
                        what = "it has fewer lines" if line is None else f"line {line.place.number} differs"
                        raise ForerunError(
                            f"{self._path} answers another input than {self._source} ({what}); {_OTHERWISE}."
                        )
                    self.done, self.failed = self.done + 1, self.failed + failed
                    records_end, job_end = records.tell(), job.tell()
        if not self.done and self._job_path.exists():
            with self._job_path.open("rb") as job:
                if not _OPENING.startswith(job.read(len(_OPENING)).rstrip(b"\0")):
                    raise ForerunError(f"{self._job_path} is not Forerun's; move it, or give another -o.")
        # In this order, so that a kill between the two leaves no record that the job file lacks.
        with _writing(self._path):
            if os.fstat(self._records.fileno()).st_size > records_end:
                self._records.truncate(records_end)
                os.fsync(self._records)
            if self.done:
                os.truncate(self._job_path, job_end)
            else:
                self._header = _json_line({"forerun_batch": FORMAT, **asdict(identity)})
        return next((line.place for line in lines), None)

    def append(self, records: Sequence[Record]) -> None:
        entries = [_json_line([record.asked, digest(record.data), record.failed]) for record in records]
        with _writing(self._path):
            with self._job_path.open("wb" if self._header else "ab") as job:
                job.writelines([self._header, *entries])
                job.flush()
                os.fsync(job)
            self._header = b""
            rest = memoryview(b"".join(record.data + b"\n" for record in records))
            while rest:
                rest = rest[self._records.write(rest) :]
        self.done += len(records)
        self.failed += sum(record.failed for record in records)

    def _read_header(self, job: BinaryIO) -> Identity:
        match _parsed(job.readline()):
            case {"forerun_batch": int(version)} if version > FORMAT:
                raise ForerunError(f"{self._path} was made by a later Forerun; upgrade to resume it.")
            case {
                "forerun_batch": 1,
                "target": {"model": model, "engine": engine, "instruction_set": instruction_set},
                "settings": dict(settings),
                "drafting": dict() | None as drafting,
            }:
                return Identity(Target(model, engine, instruction_set), settings, drafting)
        raise ForerunError(f"{self._job_path} is damaged, so {self._path} cannot be resumed; {_OTHERWISE}.")

    def _read_entry(self, job: BinaryIO, record: bytes) -> tuple[str, bool]:
        match _parsed(job.readline()):
            case [str(asked), str(written), bool(failed)] if _matches(record, written):
                return asked, failed
        raise ForerunError(
            f"Line {self.done + 1} of {self._path} is not what {self._job_path.name} says was written; "
            f"{_OTHERWISE}."
        )


@contextmanager
def open_output(path: Path, source: Path) -> Iterator[Output]:
    """Holds a lock on it, which ends with the process."""
    for ours in (path, _job_path(path)):
        if ours.exists() and ours.samefile(source):
            raise ForerunError(f"The output would overwrite the input {source}; give another -o.")
        if str(path) == "-" or (ours.exists() and not ours.is_file()):
            raise ForerunError(f"{ours} is not a regular file, which resuming needs; give -o a file's name.")
    with _writing(path):
        records = path.open("ab", buffering=0)
    with records:
        try:
            fcntl.flock(records, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise ForerunError(f"Another run is writing {path}; wait for it, or give another -o.") from error
        yield Output(path, records, source)
        with _writing(path):
            os.fsync(records)


def _job_path(path: Path) -> Path:
    return Path(f"{path}.job")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ForerunError(
            f"Cannot write {error.filename or path} ({error.strerror}); mend that, and run the command again."
        ) from error


def _matches(record: bytes, written: str) -> bool:
    """Or is the start of a record. After a power cut, some file systems show zeros for the rest."""
    kept = record.rstrip(b"\0")
    if digest(kept) == written:
        return True
    return not kept.endswith(b"\n") and kept[:1] in b"{" and _parsed(kept) is None


def _parsed(data: bytes) -> object:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _json_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
