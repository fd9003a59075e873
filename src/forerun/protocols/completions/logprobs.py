"""Log-probabilities in OpenAI's two forms."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, starmap

from forerun.frontend.job import Job
from forerun.frontend.reply import TokenLogprob, top_pairs
from forerun.protocols.bodies import Json
from forerun.text.tokenizer.detokenizer import Detokenizer, bytes_in_text
from forerun.text.tokenizer.tokenizer import Tokenizer

_LEAST = -9999.0  # JSON has no infinity


class Offsets:
    """Where each token of a choice starts in the prompt's text and the reply's, taken together."""

    def __init__(self, tokenizer: Tokenizer, text: str, job: Job | None, echoed: Sequence[int]) -> None:
        """The `echoed` offsets come first. Without a `job`, no reply follows them."""
        silent = job.silent_tokens(tokenizer.special_token_ids) if job else frozenset()
        self._echoed = iter(echoed)
        self._detokenizer = Detokenizer(tokenizer, job.text_before if job else (), silent)
        self._spaceless = job.spaceless_starts if job else frozenset()
        self._length = len(text)

    def of(self, token: int) -> int:
        """A character counts at its first byte."""
        if (offset := next(self._echoed, None)) is not None:
            return offset
        offset = self._length + self._detokenizer.pending
        text = self._detokenizer.push(token)
        self._length += len(text.removeprefix(" " * (token in self._spaceless)))
        self._spaceless = frozenset()
        return offset


class Logprobs:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes, self._specials = bytes_in_text(tokenizer), tokenizer.special_token_ids

    def of_chat(self, records: Sequence[TokenLogprob] | None) -> Json | None:
        return None if records is None else {"content": self.entries(records), "refusal": None}

    def entries(self, records: Sequence[TokenLogprob]) -> Iterator[Json]:
        return (
            self._entry(each.token_id, each.logprob)
            | {"top_logprobs": [*starmap(self._entry, top_pairs(each))]}
            for each in records
        )

    def of_text(self, tokens: Sequence[TokenLogprob | int], offsets: Offsets) -> Json:
        """A bare id, as a prompt's first, has no probability."""
        ids = [each if isinstance(each, int) else each.token_id for each in tokens]
        return {
            "tokens": map(self._name, ids),
            "token_logprobs": (
                None if isinstance(each, int) else max(each.logprob, _LEAST) for each in tokens
            ),
            "top_logprobs": (None if isinstance(each, int) else self._top(each) for each in tokens),
            "text_offset": map(offsets.of, ids),
        }

    def in_prompt(self, text: str, ids: Sequence[int]) -> list[int]:
        """The tokens' offsets. A tokenizer may add tokens and spaces that the text lacks."""
        data = text.encode()
        characters = list(accumulate((byte & 0xC0 != 0x80 for byte in data), initial=0))
        found, end = [], len(data)
        for token in reversed(ids):
            own = self._bytes(token)
            spellings = (each for each in (own, own.removeprefix(b" ")) if data.endswith(each, 0, end))
            end = max(0, end - len(next(spellings, b"" if token in self._specials else own)))
            found.append(characters[end])
        return found[::-1]

    def _top(self, record: TokenLogprob) -> dict[str, float]:
        """The chosen token is among them. Of two with one name, the better stays."""
        top: dict[str, float] = {}
        for token, logprob in (*top_pairs(record), (record.token_id, record.logprob)):
            top.setdefault(self._name(token), max(logprob, _LEAST))
        return top

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._name(token),
            "logprob": max(logprob, _LEAST),
            "bytes": list(self._bytes(token)),
        }

    def _name(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")
