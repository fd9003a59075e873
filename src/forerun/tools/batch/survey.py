"""One read of the whole input, before the model loads. The run answers the lines that this has seen."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from forerun.errors import ForerunError
from forerun.tools.batch.asking import Defaults, checked_settings, is_posted, read_line
from forerun.tools.batch.columns import columns, ignored_warning, like_settings
from forerun.tools.batch.lines import DIGEST_BYTES, read_object
from forerun.tools.batch.source import Source
from forerun.tools.batch.tables.names import listed

_NAMED_FIELDS = 8


@dataclass(frozen=True)
class Survey:
    """An index counts the lines that are not empty, from 0."""

    source: Source
    digests: bytes  # each line's, end to end
    bad: bytes  # for each line, whether it fails whatever the model and the machine
    first_fault: str
    notes: list[str]  # on what is left out or ignored
    rejection: bool  # whether the drafter may reach any line's tokens

    @property
    def path(self) -> Path:
        return self.source.path

    @property
    def lines(self) -> int:
        return len(self.bad)

    @property
    def changed(self) -> ForerunError:
        return ForerunError(
            f"{self.path} has changed during the run; run the command again once it is as it should be."
        )

    def has(self, index: int, digest: str) -> bool:
        start = DIGEST_BYTES * index
        return index < self.lines and self.digests[start : start + DIGEST_BYTES].hex() == digest

    def require(self, index: int, digest: str) -> None:
        if not self.has(index, digest):
            raise self.changed

    def require_unchanged(self) -> None:
        count = 0
        for count, line in enumerate(self.source.lines() if self.path.is_file() else (), 1):
            if count > self.lines:
                raise ForerunError(f"{self.path} has grown during the run; the same command goes on.")
            self.require(count - 1, line.digest)
        if count < self.lines:
            raise self.changed

    def require_a_good_line(self) -> None:
        if all(self.bad):
            raise ForerunError(f"No line of {self.path} can be answered. {self.first_fault}")

    def warn(self) -> None:
        """Called before the model loads, while stopping is still cheap."""
        if bad := sum(self.bad):
            message = f"{bad} of {self.lines} lines will get an error record. {self.first_fault}"
            warnings.warn(message, stacklevel=1)
        for note in self.notes:
            warnings.warn(note, stacklevel=1)


def survey(path: Path, defaults: Defaults) -> Survey:
    """Refuses a file that is neither a table nor JSONL."""
    if path.exists() and not path.is_file():
        raise ForerunError(f"{path} is not a regular file, and is read twice; save it to one file first.")
    digests, bad = bytearray(), bytearray()
    objects, first_fault = 0, ""
    ignored: list[str] = []
    notes: list[str] = []
    source, template = Source(path, defaults.template), defaults.template
    rejection = defaults.settings.get("rule") == "rejection"
    for line in source.lines(notes.append):
        digests += bytes.fromhex(line.digest)
        try:
            row = read_object(line)
            objects += 1
            settings = checked_settings(read_line(line, row, defaults), defaults)
        except ForerunError as error:
            bad.append(True)
            first_fault = first_fault or f"Line {line.number}: {error}"
            continue
        except Exception:  # The run will meet it too, and give this line alone an error record.
            bad.append(False)
            continue
        bad.append(False)
        if template is not None:
            unread = like_settings(row, but=["prompt", "messages", *template.names])
        else:
            unread = [] if line.is_row or is_posted(row) else columns(row)
        ignored = list(dict.fromkeys([*ignored, *unread]))[:_NAMED_FIELDS]
        rejection |= settings.get("rule") == "rejection"
    if not bad:
        raise ForerunError(f'{path} is empty; write one {{"prompt": "..."}} on each line.')
    if not objects:
        table = "A table's name must end in .csv, .tsv or .parquet."
        raise ForerunError(f"No line of {path} is a JSON object. {first_fault} {table}")
    if ignored and template is not None:
        notes.append(
            f"Under --prompt-template these columns are only data, and set nothing: {listed(ignored)}."
        )
    elif ignored:
        notes.append(ignored_warning(ignored))
    return Survey(source, bytes(digests), bytes(bad), first_fault, notes, rejection)
