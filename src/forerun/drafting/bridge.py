"""The target's tokens as a draft model's, and back."""

from collections.abc import Sequence
from itertools import groupby
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.decoding.engine import EncoderInput
from forerun.text.tokenizer.detokenizer import bytes_in_text
from forerun.text.tokenizer.tokenizer import Tokenizer

NO_TOKEN = -1


class Bridge(Protocol):
    @property
    def back(self) -> NDArray[np.int32]:
        """For each of the drafter's ids, the target's token that it suggests, or `NO_TOKEN`."""

    def opening(
        self, encoder_input: EncoderInput | None, prompt: Sequence[int]
    ) -> tuple[EncoderInput | None, list[int]]:
        """The drafter's inputs, for the target's."""

    def token(self, token: int) -> Sequence[int]:
        """One or more of the drafter's tokens, for one of the target's reply."""


class SameTokens:
    """One tokenizer. Either model's table may be padded further than the other's."""

    def __init__(self, target_size: int, drafter_size: int) -> None:
        ids = np.arange(drafter_size, dtype=np.int32)
        self.back = np.where(ids < target_size, ids, np.int32(NO_TOKEN))

    def opening(
        self, encoder_input: EncoderInput | None, prompt: Sequence[int]
    ) -> tuple[EncoderInput | None, list[int]]:
        if encoder_input is not None:
            encoder_input = EncoderInput(
                tuple(self.token(token)[0] for token in encoder_input.tokens), encoder_input.samples
            )
        return encoder_input, [self.token(token)[0] for token in prompt]

    def token(self, token: int) -> Sequence[int]:
        return (token if token < len(self.back) else 0,)


class _Spellings:
    """A vocabulary by the bytes that each token adds to a text. Special tokens stand apart, by name."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        ids = [token for token in tokenizer.vocabulary().values() if token < size]
        self.special = {
            token: tokenizer.spelling(token) for token in tokenizer.special_token_ids if token < size
        }
        data = bytes_in_text(tokenizer)
        self.bytes = {token: data(token) for token in sorted(ids) if token not in self.special}
        self.ends = sorted(token for token in tokenizer.end_token_ids if token < size)
        self._by_name = {name: token for token, name in self.special.items()}
        self._by_bytes = {text: token for token, text in self.bytes.items()}

    def longest(self, text: bytes) -> tuple[int, int]:
        """The longest token that starts `text`, and the bytes to go on by."""
        sizes = (size for size in range(len(text), 0, -1) if text[:size] in self._by_bytes)
        size = next(sizes, 0)
        return (self._by_bytes[text[:size]], size) if size else (NO_TOKEN, 1)

    def counterpart(self, other: "_Spellings", token: int) -> int:
        """Of a token that has no text there."""
        end = self.ends[0] if self.ends and token in other.ends else NO_TOKEN
        return self._by_name.get(other.special.get(token), end)


class ThroughText:
    """Two tokenizers, or a model with an encoder beside one without.

    The draft model gets the prompt as its own tokenizer splits it, and the reply one target token at a time.
    So no token in its KV cache ever changes. Each of its tokens suggests the target's longest one that starts
    with the same text.
    """

    def __init__(
        self, target: Tokenizer, target_size: int, drafter: Tokenizer, drafter_size: int, start: Sequence[int]
    ) -> None:
        """`start` opens the drafter's reply if its encoder reads text, and is empty otherwise."""
        self._target, self._drafter, self._start = target, drafter, start
        self._theirs, self._ours = _Spellings(target, target_size), _Spellings(drafter, drafter_size)
        self._break = max(0, self._ours.longest(b"\n")[0], self._ours.longest(b" ")[0] if start else 0)
        self.back = np.full(drafter_size, NO_TOKEN, np.int32)
        for token, text in self._ours.bytes.items():
            self.back[token] = self._theirs.longest(text)[0]
        for token in self._ours.special:
            self.back[token] = self._theirs.counterpart(self._ours, token)

    def opening(
        self, encoder_input: EncoderInput | None, prompt: Sequence[int]
    ) -> tuple[EncoderInput | None, list[int]]:
        given = [*(() if encoder_input is None else encoder_input.tokens), *prompt]
        if self._start:
            text = self._target.decode(given, skip_special_tokens=True)
            tokens = self._encode(text, add_special_tokens=True) or [self._break]
            return EncoderInput(tuple(tokens)), list(self._start)
        tokens = []
        for special, run in groupby(given, self._theirs.special.__contains__):
            if special:
                tokens += [self.token(token)[0] for token in run]
            else:
                tokens += self._encode(self._target.decode(run, skip_special_tokens=True))
        sound = encoder_input.samples if encoder_input else b""
        return (EncoderInput(samples=sound) if sound else None), tokens

    def token(self, token: int) -> Sequence[int]:
        text, tokens = self._theirs.bytes.get(token, b""), []
        while text:
            found, size = self._ours.longest(text)
            tokens.append(found)
            text = text[size:]
        # Another model's end token would make the drafter start a new text in the middle of a chat.
        if token in self._theirs.special and token not in self._theirs.ends:
            tokens.append(self._ours.counterpart(self._theirs, token))
        return [found for found in tokens if found != NO_TOKEN] or [self._break]

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        tokens = self._drafter.encode(text, add_special_tokens=add_special_tokens)
        return [token for token in tokens if token < len(self.back)]
