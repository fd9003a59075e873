"""SentencePiece's merging: the neighbours that spell the best-scored token join first, the leftmost on a tie.

The tokenizers library gives every merge a rank of its own, and so cannot express a tie. Llama 2's runs of
spaces all tie, and so does every token of a file that was converted from tokenizer.json.
"""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import lru_cache, partial
from heapq import heappop, heappush
from itertools import groupby

SPACE = "▁"
# Chinese has no spaces, so a whole prompt can be one word, and caching those would fill the memory.
_LONGEST_CACHED = 32


class ScoredMerges:
    """Joins the tokens of single characters. Bytes and the `added` tokens stay as they are."""

    def __init__(self, ids: Mapping[str, int], scores: Sequence[float], added: Set[str]) -> None:
        self._letters = {token: text for text, token in ids.items() if len(text) == 1 and text not in added}
        # A merge crosses a space only after a character in `glued`, so other words can be cached.
        inner = (text for text in ids if SPACE in text[1:])
        glued = {SPACE, *(part[-1] for text in inner for part in text.split(SPACE)[:-1] if part)}
        self._word_start = re.compile(f"(?<=[^{re.escape(''.join(glued))}])(?={SPACE})")
        self._merged = partial(_merged, ids, scores)
        self._cached = lru_cache(maxsize=1 << 14)(self._merged)

    def __call__(self, tokens: Iterable[int]) -> list[int]:
        result: list[int] = []
        for are_letters, run in groupby(tokens, self._letters.__contains__):
            if are_letters:
                for word in self._word_start.split("".join(map(self._letters.__getitem__, run))):
                    result += (self._merged if len(word) > _LONGEST_CACHED else self._cached)(word)
            else:
                result += run
        return result


def _merged(ids: Mapping[str, int], scores: Sequence[float], word: str) -> list[int]:
    ends = {start: start + 1 for start in range(len(word))}  # of each piece, by its start
    starts = {end: start for start, end in ends.items()}
    pairs: list[tuple[float, int, int, int]] = []

    def offer(middle: int) -> None:
        if middle in starts and middle in ends:
            start, end = starts[middle], ends[middle]
            if (token := ids.get(word[start:end])) is not None:
                heappush(pairs, (-scores[token], start, middle, end))

    for middle in ends:
        offer(middle)
    while pairs:
        _, start, middle, end = heappop(pairs)
        if ends.get(start) == middle and ends.get(middle) == end:
            del starts[middle], ends[middle]
            starts[end], ends[start] = start, end
            offer(start)
            offer(end)
    return [ids[word[start:end]] for start, end in ends.items()]
