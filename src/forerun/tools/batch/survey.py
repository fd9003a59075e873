"""One read of the whole input, before the model loads. The run answers the lines that this has seen."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from forerun.errors import ForerunError
from forerun.tools.batch.asking import Defaults, checked_settings, is_posted, read_request
from forerun.tools.batch.columns import columns, ignored_warning
from forerun.tools.batch.lines import DIGEST_BYTES, read_lines, read_object

_NAMED_FIELDS = 8


@dataclass(frozen=True)
class Survey:
    """An index counts the lines that are not empty, from 0."""

    path: Path
    digests: bytes  # each line's, end to end
    bad: bytes  # for each line, whether it fails whatever the model and the machine
    first_fault: str
    ignored: list[str]  # some of the user's own columns
    rejection: bool  # whether the drafter may reach any line's tokens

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
        for count, line in enumerate(read_lines(self.path) if self.path.is_file() else (), 1):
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
        if self.ignored:
            warnings.warn(ignored_warning(self.ignored), stacklevel=1)


def survey(path: Path, defaults: Defaults) -> Survey:
    """Refuses a file that is not JSONL at all."""
    if path.exists() and not path.is_file():
        raise ForerunError(f"{path} is not a regular file, and is read twice; save it to a JSONL file first.")
    digests, bad = bytearray(), bytearray()
    objects, first_fault = 0, ""
    ignored: list[str] = []
    rejection = defaults.settings.get("rule") == "rejection"
    for line in read_lines(path):
        digests += bytes.fromhex(line.digest)
        try:
            row = read_object(line)
            objects += 1
            settings = checked_settings(read_request(row, defaults), defaults)
        except ForerunError as error:
            bad.append(True)
            first_fault = first_fault or f"Line {line.place.number}: {error}"
            continue
        except Exception:  # The run will meet it too, and give this line alone an error record.
            bad.append(False)
            continue
        bad.append(False)
        if not is_posted(row):
            ignored = list(dict.fromkeys([*ignored, *columns(row)]))[:_NAMED_FIELDS]
        rejection |= settings.get("rule") == "rejection"
    if not bad:
        raise ForerunError(f'{path} is empty; write one {{"prompt": "..."}} on each line.')
    if not objects:
        raise ForerunError(f"No line of {path} is a JSON object. {first_fault}")
    return Survey(path, bytes(digests), bytes(bad), first_fault, ignored, rejection)
