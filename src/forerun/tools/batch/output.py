"""The output: what is left to answer, and where each new record goes.

A reply stands for good. An error record stands only until a later run has something else for its line,
since no run can tell for sure whether the line or the machine was at fault.
"""

import time
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from forerun.errors import ForerunError
from forerun.tools.batch.held import HeldFile
from forerun.tools.batch.identity import Identity
from forerun.tools.batch.job_file import OTHERWISE, Header, Reader, entry, opening, require_ours
from forerun.tools.batch.lines import digest
from forerun.tools.batch.records import Record, cut_replies, gist
from forerun.tools.batch.survey import Survey

# Replacing records copies the output. They are batched, so that this takes a twentieth of the time.
_PATIENCE = 20
_WAITING_BYTES = 64 * 2**20


class _Retry(NamedTuple):
    """A line's index, and what is known of its error record."""

    line: int
    digest: str
    gist: str


class Output:
    """`done` and `failed` count the records of earlier runs too."""

    def __init__(self, records: HeldFile, job: HeldFile, survey: Survey, identity: Identity) -> None:
        """Reads what earlier runs have left, and changes no file."""
        self._records, self._job, self._input = records, job, survey
        self._header = Header(identity)
        self.done = self.failed = 0
        self._ends: tuple[int, int] | None = (0, 0)  # where both files are cut before they are written
        self._retries: deque[_Retry] = deque()
        self._waiting: dict[int, Record] = {}  # by their lines' indices
        self._replaced: set[str] = set()  # the digests of the records that those will replace
        self._waiting_bytes, self._due = 0, 0.0
        if records.size:
            self._resume()
        else:
            require_ours(job.path)

    @property
    def context(self) -> int | None:
        """The context length of the run that began the job."""
        return self._header.context

    @property
    def retries(self) -> int:
        return len(self._retries)

    def left(self) -> Sequence[int]:
        """The indices of the lines whose records `add` expects, in order."""
        return array("I", chain((retry.line for retry in self._retries), range(self.done, self._input.lines)))

    def add(self, records: Sequence[Record], context: int) -> None:
        """`context` is the context length of the model that made them."""
        retried = min(len(records), self.retries)
        for record in records[:retried]:
            retry = self._retries.popleft()
            self._input.require(retry.line, record.asked)
            if gist(record) != retry.gist:
                self._waiting[retry.line] = record
                self._replaced.add(retry.digest)
                self._waiting_bytes += len(record.data)
        if self._waiting and (
            not self._retries or self._waiting_bytes > _WAITING_BYTES or time.monotonic() >= self._due
        ):
            self._replace()
        if records[retried:]:
            self._append(records[retried:], context)

    def finish(self) -> int:
        """Reads all three files again by their paths, and refuses unless each line has its record.

        Returns how many replies have the finish reason "length".
        """
        self._make_ready()
        self._records.sync()
        found = cut = 0
        with self._reader() as reader:
            for record in reader:
                found, cut = found + 1, cut + cut_replies(record)
        self._input.require_unchanged()
        self._make_ready()
        if self._retries or found != self._input.lines:
            raise self._input.changed
        return cut

    def _resume(self) -> None:
        path, survey = self._records.path, self._input
        if not self._job.size:
            raise ForerunError(f"{path} exists, but has no {self._job.path.name} to resume by; {OTHERWISE}.")
        with self._reader() as reader:
            difference = self._header.identity.difference(reader.header.identity)
            for index, record in enumerate(reader):
                same = survey.has(index, record.asked)
                if record.failed:
                    if not (same and survey.bad[index]):
                        self._retries.append(_Retry(index, digest(record.data), gist(record)))
                elif difference:
                    raise ForerunError(f"{path} was made {difference}, or another -o.")
                elif not same:
                    raise self._another_input(index)
                self.done, self.failed = self.done + 1, self.failed + record.failed
        if self.done == self.failed:
            # Errors alone are no work to keep, and must not stand in the way of a mended command.
            self.done = self.failed = 0
            self._retries.clear()
        elif self.done > survey.lines:
            raise self._another_input(survey.lines)
        else:
            self._header, self._ends = reader.header, (reader.records_end, reader.job_end)

    def _another_input(self, index: int) -> ForerunError:
        line = next(islice(self._input.source.lines(), index, None), None)
        what = "it has fewer lines" if line is None else f"line {line.number} differs"
        return ForerunError(
            f"{self._records.path} answers another input than {self._input.path} ({what}); {OTHERWISE}."
        )

    def _make_ready(self) -> None:
        self._records.check()
        self._job.check()
        if self._ends is not None:
            # In this order, so that a kill between the two leaves no record that the job file lacks.
            self._records.cut(self._ends[0])
            self._job.cut(self._ends[1])
            self._ends = None

    def _append(self, records: Sequence[Record], context: int) -> None:
        for index, record in enumerate(records, self.done):
            self._input.require(index, record.asked)
        self._make_ready()
        if not self.done:
            self._header = replace(self._header, context=context, opening=opening(records[0]))
            self._job.append(self._header.line())
        self._job.append(b"".join(map(entry, records)))
        self._job.sync()
        self._records.append(b"".join(record.data + b"\n" for record in records))
        self.done += len(records)
        self.failed += sum(record.failed for record in records)

    def _replace(self) -> None:
        started = time.monotonic()
        self._make_ready()
        self._header = replace(self._header, replaced=frozenset(self._replaced))
        if 0 in self._waiting:
            self._header = replace(self._header, opening=opening(self._waiting[0]))
        # The new job file takes its place first, and describes both the old output and the new.
        with self._records.replacement() as records, self._job.replacement() as job, self._reader() as old:
            job.write(self._header.line())
            for index, former in enumerate(old):
                record = self._waiting.get(index, former)
                job.write(entry(record))
                records.write(record.data + b"\n")
        self.failed -= sum(not record.failed for record in self._waiting.values())
        self._waiting, self._replaced, self._waiting_bytes = {}, set(), 0
        self._due = started + _PATIENCE * (time.monotonic() - started)

    @contextmanager
    def _reader(self) -> Iterator[Reader]:
        with self._records.path.open("rb") as records, self._job.path.open("rb") as job:
            yield Reader(records, job)


@contextmanager
def hold_files(path: Path, input_path: Path) -> Iterator[tuple[HeldFile, HeldFile]]:
    """The output and its job file."""
    job_path = Path(f"{path}.job")
    for ours in (path, job_path):
        if ours.exists() and ours.samefile(input_path):
            raise ForerunError(f"The output would overwrite the input {input_path}; give another -o.")
        if str(path) == "-" or (ours.exists() and not ours.is_file()):
            raise ForerunError(f"{ours} is not a regular file, which resuming needs; give -o a file's name.")
    with ExitStack() as stack:
        records = stack.enter_context(closing(HeldFile(path)))
        if job_path.exists() and job_path.samefile(path):
            raise ForerunError(f"{job_path} is a link to {path}; remove the link, or give another -o.")
        # It holds the start of a record, so nobody may read it who may not read the output.
        yield records, stack.enter_context(closing(HeldFile(job_path, records.mode & 0o666)))
