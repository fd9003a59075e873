"""One read of the whole input, before the model loads."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from forerun.errors import ForerunError
from forerun.tools.batch.asking import Defaults, Prompted, read_request, unread_fields
from forerun.tools.batch.lines import read_lines, read_object

_NAMED_FIELDS = 8


@dataclass(frozen=True)
class Survey:
    lines: int
    rejection: bool  # whether the drafter may reach any line's tokens


def survey(path: Path, defaults: Defaults) -> Survey:
    """Refuses a file that is not JSONL at all, and warns of bad lines while stopping is still cheap."""
    if path.exists() and not path.is_file():
        raise ForerunError(f"{path} is not a regular file, and is read twice; save it to a JSONL file first.")
    lines = objects = bad = 0
    first_fault = ""
    unread: list[str] = []
    rejection = defaults.settings.get("rule") == "rejection"
    for line in read_lines(path):
        lines += 1
        try:
            row = read_object(line)
            objects += 1
            request = read_request(row, defaults)
        except ForerunError as error:
            bad += 1
            first_fault = first_fault or f"Line {line.place.number}: {error}"
            continue
        unread = list(dict.fromkeys([*unread, *unread_fields(row)]))[:_NAMED_FIELDS]
        rejection |= isinstance(request, Prompted) and request.settings.get("rule") == "rejection"
    if not lines:
        raise ForerunError(f'{path} is empty; write one {{"prompt": "..."}} on each line.')
    if not objects:
        raise ForerunError(f"No line of {path} is a JSON object. {first_fault}")
    if bad:
        warnings.warn(f"{bad} of {lines} lines will get an error record. {first_fault}", stacklevel=1)
    if unread:
        names = ", ".join(f"{name!r:.40}" for name in unread)
        warnings.warn(f"These fields are no settings, and are ignored: {names}.", stacklevel=1)
    return Survey(lines, rejection)
