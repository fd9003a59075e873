"""The tokens that open a Whisper transcript: earlier text, the language and the task."""

import re
from collections.abc import Mapping
from typing import Any

from forerun.errors import ForerunError
from forerun.text.tokenizer.tokenizer import Tokenizer

_MARK = re.compile(r"<\|([^|<>]*)\|>")
# Every transcript gets these, so naming them changes nothing.
_IMPLIED = ("startoftranscript", "notimestamps")


def transcript_opening(
    tokenizer: Tokenizer, config: Mapping[str, Any], start: int, prompt: str
) -> tuple[list[int], int, list[int]]:
    """The tokens, the language's place among them, and the languages to choose from if none is named.

    Marks in `prompt` such as <|de|> and <|translate|> set the language and the task. The rest of it
    counts as what was said before.
    """
    languages, tasks = config.get("lang_to_id") or {}, config.get("task_to_id") or {}
    forced = [token for _, token in config.get("forced_decoder_ids") or ()]
    language = languages.get(str(config.get("language"))) or _among(forced, languages)
    task = tasks.get(config.get("task")) or _among(forced, tasks)
    for mark in _MARK.finditer(prompt):
        if mark[0] in languages:
            language = languages[mark[0]]
        elif mark[1] in tasks:
            task = tasks[mark[1]]
        elif mark[1] not in _IMPLIED:
            raise ForerunError(
                f"The model knows no language or task {mark[0]!r:.40}; "
                + (
                    "use marks such as <|de|> and <|translate|>."
                    if languages
                    else "it only transcribes English."
                )
            )
    if task is None and language is not None:
        task = tasks.get("transcribe")

    ids = [start]
    if earlier := _MARK.sub("", prompt).strip():
        if (previous := config.get("prev_sot_token_id")) is None:
            raise ForerunError(
                "The checkpoint has no prev_sot_token_id for earlier text; leave the prompt out."
            )
        ids = [previous, *tokenizer.encode(f" {earlier}", add_special_tokens=False), start]
    choices = sorted(languages.values()) if language is None else []
    marks = (choices[0] if choices else language, task, config.get("no_timestamps_token_id"))
    return ids + [mark for mark in marks if mark is not None], len(ids), choices


def _among(tokens: list[int | None], named: Mapping[str, int]) -> int | None:
    return next((token for token in tokens if token in named.values()), None)
