"""The job file's format, and whether an output is the one that it describes.

Its first line is the job's header, and each later line describes one record. That line is on the disk
before its record is written, so after any kill the output is a prefix of what it describes.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from forerun.errors import ForerunError
from forerun.tools.batch.identity import Identity, Target
from forerun.tools.batch.lines import digest
from forerun.tools.batch.records import Record, starts_a_record

FORMAT = 2
OTHERWISE = "give another -o, or delete it to start over"
_SIGNATURE = b'{"forerun_batch":'
_OPENING_BYTES = 256
_PART_OF_AN_ENTRY = re.compile(rb'[\[\0][\[\]", 0-9a-flrstu\0]*\s*')


@dataclass(frozen=True)
class Header:
    """A job file may lack all but the identity, and a reader may ignore the rest."""

    identity: Identity
    context: int | None = None  # in tokens, as the first run had it
    opening: str | None = None  # of the first record, which no earlier one can vouch for if it is torn
    replaced: frozenset[str] = frozenset()  # the digests of error records that a kill may leave in the output

    def line(self) -> bytes:
        more = {"context": self.context, "opening": self.opening, "replaced": sorted(self.replaced)}
        return _json_line({"forerun_batch": FORMAT, **asdict(self.identity), **more})


def opening(record: Record) -> str:
    return record.data[:_OPENING_BYTES].decode()


def entry(record: Record) -> bytes:
    return _json_line([record.asked, digest(record.data), record.failed])


def require_ours(path: Path) -> None:
    """Before a job file is started anew. After a power cut, some file systems show zeros for the rest."""
    with path.open("rb") as job:
        start = job.read(len(_SIGNATURE))
        rest = iter(partial(job.read, 2**20), b"")
        if start != _SIGNATURE and (
            not _SIGNATURE.startswith(start.rstrip(b"\0")) or any(block.strip(b"\0") for block in rest)
        ):
            raise ForerunError(f"{path} is not Forerun's; move it, or give another -o.")


class Reader:
    """Yields an output's whole records. It refuses any byte of either file that the job did not write."""

    def __init__(self, records: BinaryIO, job: BinaryIO) -> None:
        self._records, self._job = records, job
        self._damaged = ForerunError(
            f"{job.name} is damaged, so {records.name} cannot be resumed; {OTHERWISE}."
        )
        self.header = self._read_header()
        self.records_end = self.job_end = 0  # after the last whole record

    def __iter__(self) -> Iterator[Record]:
        for number, data in enumerate(self._records, 1):
            told = _parsed(self._job.readline())
            record = self._as_told(data.rstrip(b"\0").rstrip(), told)
            if record is not None and data.endswith(b"\n"):
                self.records_end, self.job_end = self._records.tell(), self._job.tell()
                yield record
            elif record is None and not (isinstance(told, list) and self._is_torn(data, first=number == 1)):
                raise ForerunError(
                    f"Line {number} of {self._records.name} is not what {Path(self._job.name).name} "
                    f"says was written; {OTHERWISE}."
                )
        if not all(map(_PART_OF_AN_ENTRY.fullmatch, self._job)):
            raise self._damaged

    def _as_told(self, data: bytes, told: object) -> Record | None:
        match told:
            case [str(asked), str(written), bool(failed)]:
                if (found := digest(data)) == written:
                    return Record(asked, data, failed)
                if found in self.header.replaced:
                    return Record("", data, failed=True)  # of no line, so that it is replaced again
        return None

    def _is_torn(self, data: bytes, *, first: bool) -> bool:
        text = data.rstrip(b"\0").decode("latin-1")
        if not (text.isascii() and text.isprintable() and _parsed(data.rstrip(b"\0")) is None):
            return False
        if first and self.header.opening is not None:
            return self.header.opening.startswith(text[:_OPENING_BYTES])
        return starts_a_record(text)

    def _read_header(self) -> Header:
        match _parsed(self._job.readline()):
            case {"forerun_batch": int(version)} if version > FORMAT:
                raise ForerunError(f"{self._records.name} was made by a later Forerun; upgrade to resume it.")
            case {
                "forerun_batch": 1 | 2,  # which only adds to the first
                "target": {"model": model, "engine": engine, "instruction_set": instruction_set},
                "settings": dict(settings),
                "drafting": dict() | None as drafting,
                **more,
            }:
                identity = Identity(Target(model, engine, instruction_set), settings, drafting)
                match more.get("context"), more.get("opening"), more.get("replaced", []):
                    case (int() | None as context, str() | None as start, list(replaced)):
                        return Header(identity, context, start, frozenset(map(str, replaced)))
        raise self._damaged


def _parsed(data: bytes) -> object:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _json_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
