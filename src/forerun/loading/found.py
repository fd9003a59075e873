"""The two steps of a load: a model is found, and then started."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.loaded import Started
from forerun.models.graph import Bits, Graph
from forerun.settings.load import Name
from forerun.text.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Found:
    """Its files have been checked, though none of its weights read.

    A drafter is started with bits, to which only the cpu engine rounds.
    """

    config: Mapping[str, Any]
    start: Callable[[Bits], Started]
    graph: Graph | None = None  # if the cpu or the cuda engine runs it


def ordinary_tokens(tokenizer: Tokenizer) -> Callable[[int], bool]:
    """Tells the tokens of text from the special ones and from the rows that only pad a table."""
    return lambda token: token not in tokenizer.special_token_ids and tokenizer.spelling(token) is not None


def short_name(name: Name) -> str:
    return Path(name).name or os.fspath(name)
