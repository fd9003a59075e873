"""A tokenizer of transformers, behind our own `Tokenizer` protocol."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

from forerun.engines.transformers.quiet import quietly
from forerun.errors import ForerunError, one_line
from forerun.text.known_formats import turn_ends
from forerun.text.template import ChatTemplate
from forerun.text.tokenizer import Tokenizer, require_characters


def read_tokenizer(name: str | Path, trust_remote_code: bool) -> Tokenizer:
    if Path(name).is_dir() and not any(
        any(Path(name).glob(files)) for files in ("token*", "vocab*", "*.model")
    ):
        return NoTokenizer(f"{name} holds none")
    with quietly(f"transformers cannot load the tokenizer of {name}"):
        return TransformersTokenizer(
            transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        )


def tokenizer_of(model: Any, trust_remote_code: bool) -> Tokenizer:
    """From where a loaded model came. Without one it still runs on token ids, so a failure waits for text."""
    if not model.name_or_path:
        return NoTokenizer("its name_or_path is empty")
    try:
        return read_tokenizer(model.name_or_path, trust_remote_code)
    except ForerunError as error:
        return NoTokenizer(one_line(error))


class TransformersTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._spellings = {token: spelling for spelling, token in tokenizer.get_vocab().items()}
        added = {token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}
        self.special_token_ids = frozenset(added | set(tokenizer.all_special_ids))
        self.response_template: object = tokenizer.response_template
        templates = tokenizer.chat_template
        self.chat_template: ChatTemplate | None = None
        if templates:
            named = templates if isinstance(templates, dict) else {"default": templates}
            self.chat_template = ChatTemplate(named, tokenizer.special_tokens_map)
        ends = {tokenizer.eos_token_id, *map(self.vocabulary().get, turn_ends(self.chat_template))}
        self.end_token_ids = frozenset(token for token in ends if token is not None)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        require_characters(text)
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool) -> str:
        hidden = self.special_token_ids if skip_special_tokens else ()
        spellings = [
            self._spellings[token] for token in ids if token in self._spellings and token not in hidden
        ]
        return str(self._tokenizer.convert_tokens_to_string(spellings)) if spellings else ""

    def spelling(self, token: int) -> str | None:
        return self._spellings.get(token)

    def vocabulary(self) -> dict[str, int]:
        return {spelling: token for token, spelling in self._spellings.items()}


class NoTokenizer:
    """For a model that came without one. It takes token ids, and its replies have no text."""

    end_token_ids: frozenset[int] = frozenset()
    special_token_ids: frozenset[int] = frozenset()
    chat_template: ChatTemplate | None = None
    response_template: object = None

    def __init__(self, cause: str) -> None:
        self._cause = cause

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if text:
            raise ForerunError(
                f"The model has no tokenizer ({self._cause}); pass token ids, or save one beside it."
            )
        return []

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool) -> str:
        return ""

    def spelling(self, token: int) -> str | None:
        return None

    def vocabulary(self) -> dict[str, int]:
        return {}
