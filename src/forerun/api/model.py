"""A loaded model."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any, Self, Unpack

from forerun.api.parts import Parts
from forerun.api.reply import Reply, TokenLogprob
from forerun.api.settings import Audio, Settings
from forerun.api.stream import ReplyBuilder, Stream
from forerun.decoding.request import Request
from forerun.errors import ForerunError
from forerun.text.prompt import Prompt


class Model:
    """Made by `forerun.load`. Several threads may call it at once, and then share its passes."""

    def __init__(self, parts: Parts) -> None:
        self._parts: Parts | None = parts
        self._context_length = parts.context_length
        self._stop = weakref.finalize(self, parts.runner.close)

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._context_length

    def generate(self, prompt: Prompt | None = None, **settings: Unpack[Settings]) -> Reply:
        """The whole reply to a string, a list of messages or a list of token ids, or to `audio`."""
        return self.generate_many([prompt], **settings)[0]

    def generate_many(self, prompts: Iterable[Prompt | None], **settings: Unpack[Settings]) -> list[Reply]:
        """Each prompt's reply, in order, and the same as `generate` would give. They share passes."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ForerunError("generate_many takes a list of prompts; for one prompt, call generate.")
        return self._replies([self._open().prepare(prompt, settings) for prompt in prompts])

    def stream(self, prompt: Prompt | None = None, **settings: Unpack[Settings]) -> Stream:
        """The reply in pieces, one for each token."""
        with ExitStack() as stack:
            [stream] = self._start([self._open().prepare(prompt, settings)], stack)
            stack.pop_all()
        return stream

    def score(
        self,
        prompt: Prompt | None,
        continuation: str | Sequence[int],
        *,
        raw: bool = False,
        audio: Audio | None = None,
    ) -> list[TokenLogprob]:
        """A record for each token of `continuation`, as if the model had generated it."""
        prepared = self._open().prepare_score(prompt, continuation, {"raw": raw, "audio": audio})
        return self._replies([prepared])[0].logprobs or []

    def tokenize(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        thinking: bool | None = None,
    ) -> list[int]:
        """The token ids that `generate` reads for this prompt: with the chat template, unless `raw`."""
        parts = self._open()
        if parts.engine.traits.encoder == "audio":
            raise ForerunError("This model reads sound, not tokens; call generate with audio=.")
        settings = {"chat_template_kwargs": chat_template_kwargs, "tools": tools, "thinking": thinking}
        given = parts.inputs(prompt, parts.settle_reading({"raw": raw, **settings}))
        return list(given.prompt if given.source is None else given.source.tokens)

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

    def _start(self, prepared: Sequence[tuple[Request, ReplyBuilder]], stack: ExitStack) -> list[Stream]:
        """The `stack` has the streams before any runs, so an error or Ctrl-C cancels them all."""
        streams = [stack.enter_context(Stream(request, builder, self)) for request, builder in prepared]
        self._open().runner.submit(request for request, _ in prepared)
        return streams

    def _replies(self, prepared: Sequence[tuple[Request, ReplyBuilder]]) -> list[Reply]:
        with ExitStack() as stack:
            streams = self._start(prepared, stack)
            for _ in chain.from_iterable(streams):
                pass
        return [stream.reply for stream in streams]
