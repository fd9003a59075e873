"""The one way to a loaded model: `prepare` makes a call's jobs, and `submit` runs them under a handle."""

import math
import secrets
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Self

from forerun.decoding.engine import Engine
from forerun.decoding.loop import Loop
from forerun.decoding.memory import Memory
from forerun.decoding.prefix import PrefixCache
from forerun.decoding.privacy import SINGLE_USE
from forerun.decoding.request import Request
from forerun.decoding.scheduler import Load
from forerun.drafting.costs import TimedEngine
from forerun.drafting.drafter import BatchDrafter
from forerun.errors import ContextError, ForerunError, blaming, must_be
from forerun.files import MAX_CHARACTERS
from forerun.frontend.bad_words import without_bad_words
from forerun.frontend.disk import disk_cache
from forerun.frontend.fingerprint import fingerprint
from forerun.frontend.handle import Handle
from forerun.frontend.inputs import Input, in_range, inputs_for, require_room
from forerun.frontend.job import Job
from forerun.frontend.reply import Event
from forerun.frontend.requests import Requests
from forerun.frontend.runner import Runner
from forerun.frontend.snapshot import snapshot
from forerun.frontend.speculation import batch_drafter, draft_settings, drafted_engine
from forerun.frontend.structure import Structure
from forerun.frontend.user_functions import in_turns
from forerun.loaded import Pair, kv_cache_bytes
from forerun.settings.call import SETTINGS, Options, new_seed, resolve_options
from forerun.settings.checks import is_list
from forerun.text.chat.prompt import Prompt, encode_continuation
from forerun.text.infill import Infill

MAX_CONTINUATIONS = 65_536


@dataclass(frozen=True)
class Probe:
    """The way past the front end, only for tools that measure a model while no request runs."""

    timed: TimedEngine
    engine: Engine  # what a loop must run for the drafter: the timed one, tapped if it is a head
    drafter: BatchDrafter
    request: Callable[[Job, Callable[[Event], object]], Request]  # for a loop of the tool's own
    prefix_caches: Sequence[PrefixCache]

    def clear_prefix_caches(self) -> None:
        for prefixes in self.prefix_caches:
            prefixes.clear()


class Frontend:
    """Any number of threads may call it at once."""

    def __init__(self, pair: Pair, name: str | None = None) -> None:
        target, engine = pair.target, pair.target.engine
        self.pair, self.engine, self.tokenizer = pair, engine, target.tokenizer
        self.name, self.run_by = name or target.name, target.run_by
        self.summary = f"{target.name}, drafted by {pair.draft.name}; {self.run_by}"
        # The limit on the KV caches' memory may hold less than the whole context.
        self.whole_context_length = engine.context_length
        self.context_length = min(pair.longest, engine.context_length)
        self._encoder_length = min(pair.longest, engine.traits.encoder_length)
        self.has_encoder, self.reads_audio = bool(engine.traits.encoder), engine.traits.encoder == "audio"
        self._inputs, self._requests = inputs_for(target), Requests(target)
        self._structure = Structure(self.tokenizer, engine.vocab_size, target.end_tokens)
        drafter = batch_drafter(timed := TimedEngine(engine), pair.draft)
        memory = Memory(pair.kv_cache_limit, lru_cache(4096)(partial(kv_cache_bytes, engine, pair.draft)))
        self._disk = disk_cache(pair, drafted := drafted_engine(timed, pair.draft))
        loop = Loop(drafted, drafter, memory, disk=self._disk)
        self._runner = Runner(loop, target.handovers + pair.draft.handovers)
        self.probe = Probe(timed, drafted, drafter, self._requests.make, loop.scheduler.prefix_caches)

    @cached_property
    def fingerprint(self) -> str:
        """A hex digest of the target's fingerprint, its tokenizer, its chat template and its defaults."""
        return fingerprint(self.pair.target)

    @property
    def load(self) -> Load:
        return self._runner.loop.scheduler.load

    def close(self) -> None:
        """End every request, and wait for the pass that is under way, and for the writes to the disk."""
        self._runner.close()
        if self._disk is not None:
            self._disk.writer.close()

    @staticmethod
    def single_use_salt() -> str:
        """For a call that shares nothing with any other, and so leaves nothing on the disk."""
        return SINGLE_USE + secrets.token_hex()

    def submit(self, jobs: Sequence[Job], handle: Handle) -> None:
        """The caller makes the handle first, so that it can cancel at any moment."""
        self._runner.submit(handle.begin(in_turns(jobs), self._requests.make, self._runner.link))

    def submit_in_thread(self, prompt: Prompt | None, settings: Mapping[str, object], handle: Handle) -> None:
        """Returns at once, and any error goes to the handle. No call waits for another's thread."""
        prompt, settings = snapshot(prompt), snapshot(settings)

        def work() -> None:
            try:
                self.submit(self.prepare(prompt, settings), handle)
            except BaseException as error:
                handle.fail(error)

        self._runner.require_other_thread()
        threading.Thread(target=work, name="forerun-prepare", daemon=True).start()

    def prepare(
        self, prompt: Prompt | None, settings: Mapping[str, object], n: int = 1, salt: str | None = None
    ) -> list[Job]:
        """A job for each of the prompt's `n` choices. Only calls with one `salt` share the prefix cache."""
        return next(self.prepare_each([prompt], settings, n, salt))

    def prepare_each(
        self,
        prompts: Iterable[Prompt | None],
        settings: Mapping[str, object],
        n: int = 1,
        salt: str | None = None,
    ) -> Iterator[list[Job]]:
        """As `prepare` for one prompt after another. They share one copy of the settings."""
        options, draft = replace(self.options(settings), salt=salt), None
        ends = frozenset(() if options.ignore_eos else self.pair.target.end_tokens)
        ends = ends.union(options.stop_token_ids)
        for prompt in prompts:
            given = self._input(prompt, options)
            prediction = self._continuation("The prediction", options.prediction, given, options)
            del prediction[self.context_length :]  # no reply gets further, and each choice indexes it
            if draft is None or draft.prediction != prediction:
                draft = draft_settings(self.pair, options, prediction)
            max_tokens = self._max_tokens(len(given.prompt), options)
            shape = self._structure.shape(given, options, max_tokens)
            if shape.grammar is not None and options.ignore_eos:
                raise ForerunError("A reply under a schema or an enforced tool must end; drop ignore_eos.")
            own = self._structure.with_bans(given, options)
            yield [Job(given, own, max_tokens, ends, shape, draft, choice) for choice in range(n)]
            if settings.get("seed") is None:
                options = replace(options, seed=new_seed())

    def prepare_score(
        self,
        prompt: Prompt | None,
        continuation: str | Sequence[int],
        settings: Mapping[str, object],
        salt: str | None = None,
    ) -> Job:
        options = replace(self._options_without_defaults(settings), salt=salt, logprobs=True)
        return self._score_job(self._input(prompt, options), continuation, options)

    def prepare_scores(
        self, prompt: Prompt | None, continuations: Collection[object], settings: Mapping[str, object]
    ) -> list[Job]:
        """As `prepare_score` for each, with the prompt read once. They are for `score_each`."""
        if len(continuations) > MAX_CONTINUATIONS:
            raise ForerunError(f"There are over {MAX_CONTINUATIONS:,} continuations; score fewer at a time.")
        options = replace(self._options_without_defaults(settings), logprobs=True)
        given, jobs = self._input(prompt, options), []
        for index, continuation in enumerate(continuations):
            with blaming(f"continuation[{index}]"):
                jobs.append(self._score_job(given, continuation, options))
        return jobs

    def _score_job(self, given: Input, continuation: object, options: Options) -> Job:
        if not isinstance(continuation, str) and not is_list(continuation):
            raise ForerunError("The continuation must be a string or a list of token ids.")
        scored = self._continuation("The continuation", continuation, given, options, self.context_length)
        if not scored:
            raise ForerunError("The continuation is empty; pass some text or a token id.")
        if (length := len(given.prompt) + len(scored)) > self.context_length:
            raise ContextError(
                f"The prompt and the continuation have {length} tokens, and the context only "
                f"{self.context_length}; shorten them."
            )
        return Job(given, options, len(scored), scored=scored)

    def tokenize(
        self, prompt: Prompt, settings: Mapping[str, object], *, must_fit: bool, limit: float = math.inf
    ) -> list[int]:
        """The encoder's tokens, if the model has one. It may give up on a prompt past `limit` tokens."""
        if self.reads_audio:
            raise ForerunError("This model reads sound, not tokens; call generate with audio=.")
        options = self._options_without_defaults(settings)
        given = self._input(prompt, options) if must_fit else self._inputs(prompt, options, limit)
        return given.prompt if given.encoder_input is None else list(given.encoder_input.tokens)

    def detokenize(self, ids: object, *, skip_special_tokens: bool) -> str:
        if not is_list(ids) or len(ids) > MAX_CHARACTERS:
            raise must_be("token_ids", ids, f"a list of up to {MAX_CHARACTERS:,} token ids")
        skips = SETTINGS["skip_special_tokens"].checked("skip_special_tokens", skip_special_tokens)
        return self.tokenizer.decode(in_range(ids, self.engine.vocab_size), skip_special_tokens=skips)

    @property
    def infill(self) -> Infill:
        if self._infill is None:
            raise ForerunError(
                "The model has no fill-in-the-middle tokens; drop suffix, or use a code model."
            )
        return self._infill

    def infill_prompt(self, prefix: str | Sequence[int], suffix: str) -> list[int]:
        require_room("The prompt with its suffix", [prefix, suffix], self.context_length)
        return self.infill.prompt(prefix, suffix, self.context_length)

    @cached_property
    def _infill(self) -> Infill | None:
        return Infill.of(self.tokenizer)

    def options(self, settings: Mapping[str, object]) -> Options:
        options = resolve_options(settings, self.pair.defaults, self.engine.vocab_size)
        return without_bad_words(options, self.tokenizer, self.engine.vocab_size)

    def speculates(self, options: Options) -> bool:
        return draft_settings(self.pair, options, []) is not None

    def with_whole_context(self) -> Self:
        """One that prepares as if memory held the whole context. Its jobs are only to be looked at."""
        other = copy(self)
        other.context_length = self.whole_context_length
        other._encoder_length = self.engine.traits.encoder_length
        return other

    def _options_without_defaults(self, settings: Mapping[str, object]) -> Options:
        """For a call that chooses no token, so the generation config has no say."""
        return resolve_options(settings, {}, self.engine.vocab_size)

    def _input(self, prompt: Prompt | None, options: Options) -> Input:
        """What could never fit is refused before the tokenizer spends time on it."""
        room = max(self.context_length, self._encoder_length)
        require_room("The prompt", [prompt, options.chat_template_kwargs], room)
        return self._inputs(prompt, options, room)

    def _continuation(
        self, name: str, text: str | Collection[int], given: Input, options: Options, limit: float = math.inf
    ) -> list[int]:
        """The text's tokens, as they go on from the prompt."""
        require_room(name, text, self.context_length)
        if isinstance(text, str):
            text = encode_continuation(
                self.tokenizer,
                given.prompt,
                text,
                is_chat=given.is_chat,
                template_variables=options.template_variables,
                limit=limit,
            )
        return in_range(text, self.engine.vocab_size)

    def _max_tokens(self, prompt_length: int, options: Options) -> int:
        if (room := self.context_length - prompt_length) <= 0:
            raise ContextError(
                f"The prompt's {prompt_length} tokens leave no room in a context of {self.context_length}; "
                "shorten it."
            )
        # Once the prompt is past the checkpoint's max_length, only the context bounds the reply.
        return min(room, options.max_tokens or max(0, (options.max_length or 0) - prompt_length) or room)
