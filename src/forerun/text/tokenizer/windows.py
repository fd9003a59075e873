"""A long text, tokenized one window at a time and with the ids that it would get whole.

A tokenizer needs hundreds of bytes for each character that it is given at once. Two windows overlap around
the end of a word, which no pre-tokenizer looks across, and they are joined at a token that both agree on.
"""

import math
import re
from collections.abc import Callable, Iterable
from itertools import accumulate, takewhile
from operator import eq

import regex

from forerun.errors import ContextError, ForerunError

_WINDOW = 1 << 16  # characters
_OVERLAP = 1 << 10  # on each side of a word's end; far longer than any token
_MAX_WORD_BYTES = 1 << 22
_WORD_END = regex.compile(r"\p{L}[^\p{L}\p{M}]|\p{N}\P{N}|\S\s")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def encode_in_windows(encode: Callable[[str], list[int]], text: str, limit: float = math.inf) -> list[int]:
    """What `encode(text)` would give. It gives up early on a text that is sure to pass `limit` tokens."""

    def window(start: int, end: int) -> list[int]:
        if surrogate := _SURROGATE.search(text, start, end):
            raise ForerunError(
                f"The text holds a lone surrogate, U+{ord(surrogate[0]):04X}, which is not a character. "
                "Remove it, or check that the input is UTF-8."
            )
        return encode(text[start:end])

    def to_a_word_end(start: int, least: int) -> tuple[list[int], int]:
        found = _WORD_END.search(text, least, least + _MAX_WORD_BYTES, concurrent=True)
        end = min(found.end() + _OVERLAP if found else len(text), len(text))
        if end - start > 2 * _WINDOW and limit < math.inf:
            # Cutting a word changes only a few tokens. Whitespace may vanish into an added token.
            starts = (at for at in range(start, end, _WINDOW) if not text[at : at + _WINDOW].isspace())
            counts = (len(window(at, min(at + _WINDOW, end))) - _OVERLAP for at in starts)
            require_within(limit, accumulate(counts, initial=len(ids) - _WINDOW))
        if len(text[start + _WINDOW : end - _OVERLAP].encode(errors="replace")) > _MAX_WORD_BYTES:
            raise ContextError(
                f"The text has over {_MAX_WORD_BYTES:,} bytes without the end of a word; "
                "break it up with spaces, or shorten it."
            )
        return window(start, end), end

    if len(text) <= _WINDOW:
        return window(0, len(text))
    ids: list[int] = []
    shared: dict[int, int] = {}  # one object for each id, or the list would take five times the memory
    start, taken = 0, 0  # of the current window: its first character, and its tokens that `ids` covers
    current, end = to_a_word_end(start, _WINDOW)
    while end < len(text):
        seam = end - 2 * _OVERLAP
        overlap = window(seam, end)
        following, next_end = to_a_word_end(seam, seam + _WINDOW)
        agreed = common_prefix_length(reversed(current[taken:]), reversed(overlap))
        if common_prefix_length(overlap, following) > len(overlap) - agreed:
            final = current[taken : len(current) - agreed]
            ids += map(shared.setdefault, final, final)
            require_within(limit, [len(ids)])
            current, start, end, taken = following, seam, next_end, len(overlap) - agreed
        else:
            current, end = to_a_word_end(start, 2 * end - start)
    ids += current[taken:]
    return ids


def require_within(limit: float, counts: Iterable[int]) -> None:
    if any(count > limit for count in counts):
        raise ContextError(f"The text has over {limit:,} tokens, which is too many; shorten it.")


def common_prefix_length(first: Iterable[int], second: Iterable[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
