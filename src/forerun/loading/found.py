"""A model is first found and then started, so that a bad file is refused before any weight is read."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from forerun.loaded import Started
from forerun.loading.hardware import Hardware
from forerun.loading.progress import Progress
from forerun.models.graph import Bits
from forerun.settings.load import Name
from forerun.text.tokenizer.tokenizer import Tokenizer


class Found(Protocol):
    """A model whose files are on the disk and have been checked."""

    @property
    def config(self) -> Mapping[str, Any]: ...

    def start(self, hardware: Hardware, progress: Progress, draft_bits: Bits = None) -> Started:
        """Reads the weights. Only a drafter has `draft_bits`, and only the cpu engine quantizes to them."""


def ordinary_tokens(tokenizer: Tokenizer) -> Callable[[int], bool]:
    """Tells the tokens of text from special tokens and from the padding of an embedding table."""
    return lambda token: token not in tokenizer.special_token_ids and tokenizer.spelling(token) is not None


def short_name(name: Name) -> str:
    return Path(name).name or os.fspath(name)
