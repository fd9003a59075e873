"""The prompts to time: ours, or a user's JSONL file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError

BUILT_IN = Path(__file__).with_name("prompts.jsonl")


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


def read_cases(path: Path) -> list[Case]:
    """Each line has "prompt", "messages" or "audio", and may have "task" and "prediction"."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise ForerunError(f"Cannot read {path} ({error}); give a JSONL file in UTF-8.") from error
    cases = [_case(path, number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not cases:
        raise ForerunError(f'{path} has no prompts; write one {{"prompt": "..."}} on each line.')
    return cases


def _case(path: Path, number: int, line: str) -> Case:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ForerunError(
            f"Line {number} of {path} is not JSON ({error}); write one object a line."
        ) from error
    audio = row.get("audio") if isinstance(row, dict) else None
    match {"prompt": "", **row} if isinstance(audio, str) else row:
        case {"prompt": str(prompt)} | {"messages": list(prompt)} if prompt or isinstance(audio, str):
            if not isinstance(row.get("prediction"), str | None):
                raise ForerunError(f'Line {number} of {path} has a "prediction" that is no string; fix it.')
            sound = path.parent / audio if isinstance(audio, str) else None
            return Case(number, str(row.get("task") or "prompts"), prompt, row.get("prediction"), sound)
    raise ForerunError(
        f'Line {number} of {path} has no prompt; give it "prompt" (text) or "messages" (a list).'
    )
