"""A loaded model."""

import weakref
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack

from forerun.api.reply import Reply, TokenLogprob
from forerun.api.settings import Options, Settings, settle, whole_number
from forerun.api.speculation import Speculation
from forerun.api.stream import ReplyBuilder, Stream
from forerun.decoding import rules
from forerun.decoding.request import Request
from forerun.decoding.runner import Runner
from forerun.decoding.sampling import Sampler
from forerun.decoding.scoring import Script
from forerun.engines.cpu.engine import CpuEngine
from forerun.errors import ForerunError
from forerun.text.prompt import Prompt, encode_prompt
from forerun.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Parts:
    """What `load` picked. The package's own tools may look inside; users may not."""

    engine: CpuEngine
    tokenizer: Tokenizer
    end_tokens: Set[int]
    defaults: Mapping[str, Any]
    speculation: Speculation
    runner: Runner
    summary: str

    def forget(self) -> None:
        """Drop the cached prefixes. Only for when no request runs."""
        self.runner.loop.prefixes.clear()
        if self.speculation.prefixes is not None:
            self.speculation.prefixes.clear()


class Model:
    """Made by `forerun.load`. Several threads may call it at once, and then share its passes."""

    def __init__(self, parts: Parts) -> None:
        self._parts: Parts | None = parts
        self._vocab_size = parts.engine.vocab_size
        self._context_length = parts.engine.context_length
        self._stop = weakref.finalize(self, parts.runner.close)

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._context_length

    def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> Reply:
        """The whole reply to a string, a list of messages or a list of token ids."""
        return self.generate_many([prompt], **settings)[0]

    def generate_many(self, prompts: Iterable[Prompt], **settings: Unpack[Settings]) -> list[Reply]:
        """Each prompt's reply, in order, and the same as `generate` would give. They share passes."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ForerunError("generate_many takes a list of prompts; for one prompt, call generate.")
        return _replies(self._start([self._prepare(prompt, settings) for prompt in prompts]))

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Stream:
        """The reply in pieces, one for each token."""
        return self._start([self._prepare(prompt, settings)])[0]

    def score(
        self, prompt: Prompt, continuation: str | Sequence[int], *, raw: bool = False
    ) -> list[TokenLogprob]:
        """A record for each token of `continuation`, bit for bit as if the model had generated it."""
        tokenizer, ids = self._open().tokenizer, self.tokenize(prompt, raw=raw)
        if isinstance(continuation, str):
            continuation = tokenizer.encode(continuation, add_special_tokens=False)
        if not isinstance(continuation, Iterable):
            raise ForerunError("The continuation must be a string or a list of token ids.")
        script = Script([*ids, *self._in_range(continuation)])
        if len(script.tokens) == len(ids):
            raise ForerunError("The continuation is empty; pass some text or a token id.")
        if len(script.tokens) > self.context_length:
            raise ForerunError(
                f"The prompt and the continuation have {len(script.tokens)} tokens, and the context only "
                f"{self.context_length}; shorten them."
            )
        options = self._settle({"logprobs": True, "max_tokens": len(script.tokens) - len(ids)})
        request, builder = self._request(ids, options, end_tokens=frozenset())
        request.drafter, request.rule = script, script.follow
        return _replies(self._start([(request, builder)]))[0].logprobs or []

    def tokenize(
        self, prompt: Prompt, *, raw: bool = False, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The token ids that `generate` reads for this prompt: with the chat template, unless `raw`."""
        return self._encode(prompt, self._settle({"raw": raw, "chat_template_kwargs": chat_template_kwargs}))

    def close(self) -> None:
        """End the requests under way, and free the weights."""
        self._stop()
        self._parts = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open(self) -> Parts:
        if (parts := self._parts) is None:
            raise ForerunError("This model is closed; load it again.")
        return parts

    def _settle(self, settings: Mapping[str, object]) -> Options:
        return settle(settings, self._open().defaults, self._vocab_size)

    def _encode(self, prompt: Prompt, options: Options) -> list[int]:
        variables = options.chat_template_kwargs
        return self._in_range(
            encode_prompt(self._open().tokenizer, prompt, raw=options.raw, template_variables=variables)
        )

    def _in_range(self, ids: Iterable[object]) -> list[int]:
        return [whole_number("A token id", token, 0, self._vocab_size - 1) for token in ids]

    def _room(self, used: int) -> int:
        if used >= self.context_length:
            raise ForerunError(
                f"The prompt's {used} tokens leave no room in a context of {self.context_length}; shorten it."
            )
        return self.context_length - used

    def _prepare(self, prompt: Prompt, settings: Mapping[str, object]) -> tuple[Request, ReplyBuilder]:
        parts, options = self._open(), self._settle(settings)
        ids = self._encode(prompt, options)
        request, builder = self._request(ids, options, parts.end_tokens)
        prediction = self._in_range(parts.tokenizer.encode(options.prediction, add_special_tokens=False))
        request.drafter = parts.speculation.drafter(options, request.sampler, prediction)
        if options.speculate and options.rule == "rejection":
            request.rule = rules.rejection
        return request, builder

    def _request(
        self, ids: list[int], options: Options, end_tokens: Set[int]
    ) -> tuple[Request, ReplyBuilder]:
        room = self._room(len(ids))
        max_tokens = min(room, options.max_tokens or room)
        builder = ReplyBuilder(
            self._open().tokenizer, ids, replace(options, max_tokens=max_tokens), end_tokens
        )
        return Request(
            ids, max_tokens, Sampler(options.sampling, options.seed, ids, self._vocab_size), builder
        ), builder

    def _start(self, prepared: Sequence[tuple[Request, ReplyBuilder]]) -> list[Stream]:
        streams = [Stream(request, builder, self) for request, builder in prepared]
        self._open().runner.submit(request for request, _ in prepared)
        return streams


def _replies(streams: Sequence[Stream]) -> list[Reply]:
    """Reads every stream to its end. An error or Ctrl-C cancels them all."""
    with ExitStack() as stack:
        for stream in [stack.enter_context(stream) for stream in streams]:
            for _ in stream:
                pass
    return [stream.reply for stream in streams]
