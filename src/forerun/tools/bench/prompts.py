"""The prompts to time: ours, or a user's JSONL file."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError, blaming
from forerun.protocols.bodies import Json, optional
from forerun.tools.batch.lines import read_lines, read_object

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_MAX_CASES = 10_000


@dataclass(frozen=True)
class Case:
    line: int
    task: str
    prompt: str | list[Any]
    prediction: str | None = None
    audio: Path | None = None

    @property
    def messages(self) -> list[Any]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt


def read_cases(path: Path, limit: int | None = None) -> list[Case]:
    """Each line has "prompt", "messages" or "audio", and may have "task" and "prediction"."""
    cases = []
    for line in islice(read_lines(path), min(limit or _MAX_CASES + 1, _MAX_CASES + 1)):
        with blaming(f"Line {line.number} of {path}"):
            cases.append(_case(line.number, read_object(line), path.parent))
    if not cases:
        raise ForerunError(f'{path} has no prompts; write one {{"prompt": "..."}} on each line.')
    if len(cases) > _MAX_CASES:
        raise ForerunError(f"{path} has more than {_MAX_CASES:,} prompts; take the first ones with --limit.")
    return cases


def _case(number: int, row: Json, folder: Path) -> Case:
    prompt = optional(row, "prompt", str) or optional(row, "messages", list) or ""
    audio = optional(row, "audio", str)
    if not prompt and not audio:
        raise ForerunError('The line has no prompt; give it "prompt" (text) or "messages" (a list).')
    task, sound = str(row.get("task") or "prompts"), folder / audio if audio else None
    return Case(number, task, prompt, optional(row, "prediction", str), sound)
