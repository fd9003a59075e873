"""Tokens to whole characters, one token at a time.

The tokenizers library's `DecodeStream` does not fit. It holds back all of a token that ends inside
a character, with no way to flush it, so text is lost at a reply's end and stop strings match late.
"""

import codecs
import re
from collections.abc import Callable, Sequence, Set
from functools import cache, partial
from itertools import islice

from forerun.text.tokenizer.tokenizer import Tokenizer

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a printable Latin-1 byte as itself, and the others in order from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_LEVEL = {chr(0x100 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b): b for b in range(256)}

# An unfinished character has at most three bytes, and so spans at most three tokens.
_PROMPT_TAIL = 3


class Detokenizer:
    """Gives the text that each token adds to the prompt's, `hidden` tokens left out."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], hidden: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._previous: list[int] = []  # the last token that has text, if any
        tail = list(islice(filter(self._has_text, reversed(prompt_ids)), _PROMPT_TAIL))
        for token in reversed(tail):
            self.push(token)

    def push(self, token: int) -> str:
        """The characters that `token` completes. Bytes that can never form one give U+FFFD."""
        if not self._has_text(token):
            return ""
        text = self._utf8.decode(token_bytes(self._tokenizer, token, self._previous))
        self._previous = [token]
        return text

    @property
    def pending(self) -> bool:
        """Whether a character has begun and not ended."""
        return bool(self._utf8.getstate()[0])

    def _has_text(self, token: int) -> bool:
        return token not in self._hidden and self._tokenizer.spelling(token) is not None


def bytes_in_text(tokenizer: Tokenizer) -> Callable[[int], bytes]:
    """Gives a token's bytes as they are after a word, so that it keeps its leading space."""
    before = tokenizer.encode("a", add_special_tokens=False) if tokenizer.spelling(0) else []
    return cache(partial(token_bytes, tokenizer, before=before))


def drops_first_space(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> bool:
    """Whether a reply starts a text, whose first word has a space that is not shown, as in T5's decoder."""
    if not all(token in tokenizer.special_token_ids for token in prompt_ids):
        return False
    word = tokenizer.encode("a", add_special_tokens=False)
    return bool(word) and token_bytes(tokenizer, word[0], word) != token_bytes(tokenizer, word[0], ())


def continuation_tokens(tokenizer: Tokenizer) -> list[int]:
    """Those whose bytes all lie within a character, after its first."""
    letters = "".join(letter for letter, byte in _BYTE_LEVEL.items() if 0x80 <= byte < 0xC0)
    spelled = re.compile(f"[{letters}]{{1,3}}|<0x[89ABab].>").fullmatch
    tokens = (token for spelling, token in tokenizer.vocabulary().items() if spelled(spelling))
    return sorted(token for token in tokens if not token_bytes(tokenizer, token, ()).decode(errors="ignore"))


def token_bytes(tokenizer: Tokenizer, token: int, before: Sequence[int]) -> bytes:
    """What `token` adds to a text. Whether a word keeps its leading space depends on what is `before`."""
    decode = partial(tokenizer.decode, skip_special_tokens=False)
    spelling, alone = tokenizer.spelling(token) or "", decode([token])
    # Decoding replaces a part of a character with U+FFFD, so such bytes come from the spelling.
    if alone != spelling and (byte := _BYTE_FALLBACK.fullmatch(spelling)):
        return bytes.fromhex(byte[1])
    if "\ufffd" in alone and all(letter in _BYTE_LEVEL for letter in spelling):
        return bytes(_BYTE_LEVEL[letter] for letter in spelling)
    return decode([*before, token])[len(decode(before)) :].encode()
