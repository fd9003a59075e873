"""The public surface: `load` and `Model`."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, Unpack, overload

from forerun.errors import ForerunError
from forerun.frontend.bulk import prepare_many, run_many
from forerun.frontend.frontend import Frontend
from forerun.frontend.handle import Handle
from forerun.frontend.job import Job
from forerun.frontend.reply import Reply, TokenLogprob
from forerun.frontend.scores import score_each
from forerun.frontend.stream import AsyncStream, Stream
from forerun.loading.drafters import DraftChoice
from forerun.loading.load import load_pairs
from forerun.loading.progress import Progress
from forerun.settings.call import Audio, Settings
from forerun.settings.checks import is_list
from forerun.settings.keywords import checking_keywords
from forerun.settings.load import LoadedModel, LoadOptions, Name
from forerun.settings.many import Many, ManySettings
from forerun.text.chat.prompt import Prompt
from forerun.text.template.template_file import read_template

_Text: TypeAlias = str | Sequence[int]


class Model:
    """Made by `forerun.load`. Several threads and tasks may call it at once, and then share its passes."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend: Frontend | None = frontend
        self._context_length = frontend.context_length
        self._stop = weakref.finalize(self, frontend.close)

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._context_length

    def generate(self, prompt: Prompt | None = None, **settings: Unpack[Settings]) -> Reply:
        """The whole reply to a string, a list of messages or a list of token ids, or to `audio`."""
        return self._reply(*self._open().prepare(prompt, settings))

    def generate_many(
        self, prompts: Iterable[Prompt | None], **settings: Unpack[ManySettings]
    ) -> list[Reply]:
        """Each prompt's reply, in order, and the same as `generate` would give. They share passes.

        With `n`, each prompt has that many samples in a row. `per_prompt` holds a mapping of settings for
        each prompt, and `progress` shows a bar. If Ctrl-C or an error ends the call, the exception's
        `replies` has those that had finished, and None for the others.
        """
        many = Many.of(settings)
        jobs = prepare_many(self._open(), prompts, many)
        return run_many(self._open(), jobs, many)

    def stream(self, prompt: Prompt | None = None, **settings: Unpack[Settings]) -> Stream:
        """The reply in pieces, one for each token."""
        jobs, handle = self._open().prepare(prompt, settings), Handle(streaming=True)
        stream = Stream(handle, self)
        try:
            self._open().submit(jobs, handle)
        except BaseException:
            stream.close()  # A notebook keeps the traceback of a Ctrl-C, and with it this stream.
            raise
        return stream

    async def agenerate(self, prompt: Prompt | None = None, **settings: Unpack[Settings]) -> Reply:
        """As `generate`, for asyncio. Cancelling the task cancels the request."""
        with Handle() as handle:
            self._open().submit_in_thread(prompt, settings, handle)
            await handle.wait_async()
            return handle.replies[0]

    def astream(self, prompt: Prompt | None = None, **settings: Unpack[Settings]) -> AsyncStream:
        """As `stream`, for `async for`. A bad prompt or setting is raised by the first read."""
        stream = AsyncStream(handle := Handle(streaming=True), self)
        self._open().submit_in_thread(prompt, settings, handle)
        return stream

    @overload
    def score(  # type: ignore[overload-overlap]  # A string is a sequence of strings too.
        self, prompt: Prompt | None, continuation: _Text, *, raw: bool = ..., audio: Audio | None = ...
    ) -> list[TokenLogprob]: ...

    @overload
    def score(
        self,
        prompt: Prompt | None,
        continuation: Sequence[_Text],
        *,
        raw: bool = ...,
        audio: Audio | None = ...,
    ) -> list[list[TokenLogprob]]: ...

    def score(
        self, prompt: Prompt | None, continuation: Any, *, raw: bool = False, audio: Audio | None = None
    ) -> list[TokenLogprob] | list[list[TokenLogprob]]:
        """A record for each token of `continuation`, as if the model had generated it.

        A list of continuations gives those records for each. They run as a tree over one prefill.
        """
        frontend, settings = self._open(), {"raw": raw, "audio": audio}
        if is_list(continuation) and any(isinstance(each, str) or is_list(each) for each in continuation):
            jobs = frontend.prepare_scores(prompt, continuation, settings)
            return score_each(jobs, self._reply, trees=frontend.engine.traits.draft_shapes == "trees")
        return self._reply(frontend.prepare_score(prompt, continuation, settings)).logprobs or []

    def tokenize(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        thinking: bool | None = None,
    ) -> list[int]:
        """The token ids that `generate` prefills for this prompt: with the chat template, unless `raw`."""
        settings = {"chat_template_kwargs": chat_template_kwargs, "tools": tools, "thinking": thinking}
        return self._open().tokenize(prompt, {"raw": raw, **settings}, must_fit=False)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The text of these tokens, as the start of a document."""
        return self._open().detokenize(token_ids, skip_special_tokens=skip_special_tokens)

    def close(self) -> None:
        """End the requests under way, and free the weights."""
        self._stop()
        self._frontend = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open(self) -> Frontend:
        if (frontend := self._frontend) is None:
            raise ForerunError("This model is closed; load it again.")
        return frontend

    def _reply(self, job: Job) -> Reply:
        with Handle() as handle:
            self._open().submit([job], handle)
            return handle.result()[0]


@checking_keywords
def load(
    model: Name | LoadedModel,
    *,
    draft: DraftChoice = "auto",
    engine: Literal["auto", "cpu", "cuda", "transformers"] = "auto",
    threads: int | None = None,
    context_length: int | None = None,
    revision: str | None = None,
    quantize: Literal["int8", "int4"] | None = None,
    trust_remote_code: bool = False,
    cache_gb: float | None = None,
    chat_template: Name | None = None,
    kv_cache_dir: Name | None = None,
    kv_cache_dir_gb: float = LoadOptions.kv_cache_dir_gb,
    adapter: Name | None = None,
) -> Model:
    """Load a Hugging Face name, a folder, a GGUF file or a model of transformers.

    "owner/model:Q4_K_M" names a repository's GGUF file. A cached model loads with no network.
    `draft` is "auto" (a draft head, a small sibling or a quantized copy, and lookup), "lookup", "quantized"
    (a 4-bit copy of the model), "unigram:FILE" or "bigram:FILE" (counts of a text), another model, a draft
    head (DFlash, DSpark or MTP), or a function from the token ids so far to draft tokens. Under the default
    rule it changes only the speed.
    `quantize` rounds the model's own weights, which does change its replies. The engine "cuda" is
    experimental, and "auto" never picks it. `chat_template` is a Jinja file that replaces the model's own.
    With `kv_cache_dir`, the prefix cache is also kept in that folder, for later processes.
    `adapter` is a LoRA adapter's name or folder, which is merged into the weights. It may also be given as
    the model, and then finds its base.
    """
    template = None if chat_template is None else read_template("chat_template", chat_template)
    options = LoadOptions(
        model,
        engine,
        threads,
        context_length,
        revision,
        quantize,
        trust_remote_code,
        cache_gb,
        template,
        kv_cache_dir,
        kv_cache_dir_gb,
        adapter,
    )
    [pair] = load_pairs(options, [draft], Progress())
    return Model(Frontend(pair))
