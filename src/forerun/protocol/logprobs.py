"""Log-probabilities in OpenAI's two forms."""

from collections.abc import Iterable, Sequence
from functools import cache, partial

from forerun.api.reply import TokenLogprob
from forerun.protocol.bodies import Json
from forerun.text.detokenizer import token_bytes
from forerun.text.tokenizer import Tokenizer

_LEAST = -9999.0  # JSON has no infinity


class Logprobs:
    def __init__(self, tokenizer: Tokenizer) -> None:
        # After a word, so that a token keeps its leading space.
        before = tokenizer.encode("a", add_special_tokens=False) if tokenizer.spelling(0) else []
        self._bytes = cache(partial(token_bytes, tokenizer, before=before))

    def of_chat(self, records: Sequence[TokenLogprob] | None) -> Json | None:
        if records is None:
            return None
        content = [self._entry(each) | {"top_logprobs": [*map(self._entry, each.top)]} for each in records]
        return {"content": content, "refusal": None}

    def of_text(self, tokens: Iterable[TokenLogprob | int], offset: int) -> tuple[Json, int]:
        """A bare id, as a prompt's first, has no probability. Also gives the offset after the last token."""
        found: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for each in tokens:
            if isinstance(each, TokenLogprob):
                token, logprob, top = each.token_id, max(each.logprob, _LEAST), self._top(each)
            else:
                token, logprob, top = each, None, None
            for column, value in zip(
                found.values(), (self._name(token), logprob, top, max(0, offset)), strict=True
            ):
                column.append(value)
            offset += self.width(token)
        return found, offset

    def width(self, token: int) -> int:
        """A character counts at its first byte."""
        return sum(byte & 0xC0 != 0x80 for byte in self._bytes(token))

    def _top(self, record: TokenLogprob) -> dict[str, float]:
        """The chosen token is among them. Of two with one name, the better stays."""
        top: dict[str, float] = {}
        for entry in (*record.top, record):
            top.setdefault(self._name(entry.token_id), max(entry.logprob, _LEAST))
        return top

    def _entry(self, record: TokenLogprob) -> Json:
        token, logprob = record.token_id, max(record.logprob, _LEAST)
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}

    def _name(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")
