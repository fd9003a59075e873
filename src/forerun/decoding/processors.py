"""Logits processors, and a call's grammar and budget: the tokens that must come next, or must not.

Each is a pure function of the history, so it holds at a drafted position as at any other.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray


class Grammar(Protocol):
    """`reply` is any tokens after the prompt, drafted ones too."""

    def allowed(self, reply: Sequence[int]) -> NDArray[np.bool_] | None:
        """A mask over the vocabulary, or None if `reply` is forbidden or over."""

    def forced(self, reply: Sequence[int]) -> int | None: ...

    def follow(self, reply: Sequence[int]) -> bool:
        """Commits the reply so far, and tells whether it is complete."""

    def copy(self) -> Self: ...


class Budget(Protocol):
    """The bound on the thinking. `reply` is as for a grammar."""

    def forced(self, reply: Sequence[int]) -> Sequence[int]:
        """If any, one of these comes next, whatever the other settings say."""

    def banned(self, reply: Sequence[int]) -> Sequence[int]: ...


@dataclass(frozen=True)
class ProcessorConfig:
    """The fields of transformers' generation config, with its meanings."""

    forced_bos_token_id: Sequence[int] = ()
    forced_eos_token_id: Sequence[int] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0

    @cached_property
    def bad_endings(self) -> Mapping[int, Mapping[tuple[int, ...], Sequence[int]]]:
        """The last tokens of the bad words, by the count of tokens before them, and by those tokens."""
        endings: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
        for *start, last in self.bad_words_ids:
            endings[len(start)].setdefault(tuple(start), []).append(last)
        return dict(endings)


@dataclass(frozen=True)
class LogitsProcessors:
    """One request's. `history` is the decoder's prompt and all tokens since."""

    config: ProcessorConfig
    prompt_length: int
    max_tokens: int
    end_tokens: Sequence[int] = ()
    encoder_tokens: Sequence[int] = ()

    def forced(self, history: Sequence[int]) -> Sequence[int]:
        """If any, one of these comes next, whatever the model says."""
        if self.config.forced_eos_token_id and len(history) == self.prompt_length + self.max_tokens - 1:
            return self.config.forced_eos_token_id
        return self.config.forced_bos_token_id if len(history) == 1 else ()

    @cached_property
    def _always_banned(self) -> NDArray[np.intp]:
        """As in transformers, an end token alone is no bad word."""
        words = np.array(self.config.bad_endings.get(0, {}).get((), ()), np.intp)
        return np.append(
            words[~np.isin(words, self.end_tokens)], np.array(self.config.suppress_tokens, np.intp)
        )

    def banned(self, history: Sequence[int]) -> NDArray[np.intp]:
        config, new = self.config, len(history) - self.prompt_length
        banned: list[int] = []
        if new == (len(history) - new == 1 and bool(config.forced_bos_token_id)):
            banned += config.begin_suppress_tokens
        if new < (config.min_new_tokens or config.min_length - self.prompt_length):
            banned += self.end_tokens
        banned += _completions(history, history, config.no_repeat_ngram_size)
        banned += _completions(history, self.encoder_tokens, config.encoder_no_repeat_ngram_size)
        for length, endings in config.bad_endings.items():
            if length:
                banned += endings.get(tuple(history[-length:]), ())
        return np.append(self._always_banned, np.array(banned, np.intp))


def _completions(history: Sequence[int], text: Sequence[int], size: int) -> list[int]:
    """The tokens that would make `history` end with `size` tokens that stand together in `text`."""
    if not 0 < size <= len(history) + 1:
        return []
    if size == 1:
        return list(text)
    tail = list(history[1 - size :])
    return [
        text[end]
        for end in range(size - 1, len(text))
        if text[end - 1] == tail[-1] and list(text[end + 1 - size : end]) == tail
    ]
