"""How a call becomes a request to a loaded model."""

import math
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import replace
from functools import lru_cache, partial

from forerun.decoding.beam import Beams, BeamSearch
from forerun.decoding.loop import Loop
from forerun.decoding.memory import Memory
from forerun.decoding.noise import request_key
from forerun.decoding.privacy import Privacy
from forerun.decoding.processors import LogitsProcessors, ProcessorConfig
from forerun.decoding.request import Request
from forerun.decoding.sampling import Sampler
from forerun.decoding.scoring import Script
from forerun.drafting.costs import TimedEngine
from forerun.errors import ContextError, ForerunError
from forerun.frontend.inputs import Input, in_range, inputs_for, require_room
from forerun.frontend.runner import Runner
from forerun.frontend.speculation import batch_drafter, draft_settings, rule
from forerun.frontend.stream import ReplyBuilder
from forerun.frontend.structure import Shape, Structure
from forerun.loaded import Pair, kv_cache_bytes
from forerun.settings.call import Options, settle
from forerun.text.chat.prompt import Prompt, encode_continuation


class Frontend:
    """The one way to a loaded model, for `Model`, the server and the tools."""

    def __init__(self, pair: Pair, name: str | None = None) -> None:
        target = pair.target
        self.pair, self.engine, self.context_length = pair, target.engine, pair.context_length
        self.name, self.run_by, self.defaults = name or target.name, target.run_by, pair.defaults
        self.tokenizer, self.inputs, self.end_tokens = target.tokenizer, inputs_for(target), target.end_tokens
        self.timed = TimedEngine(target.engine)
        self.drafter = batch_drafter(self.timed, pair.draft)
        memory = Memory(
            pair.kv_cache_limit, lru_cache(4096)(partial(kv_cache_bytes, target.engine, pair.draft))
        )
        self.runner = Runner(Loop(self.timed, self.drafter, memory), pair.handovers)
        self._structure = Structure(self.tokenizer, self.engine.vocab_size, self.end_tokens)

    @property
    def summary(self) -> str:
        return f"{self.name}, drafted by {self.pair.draft.name}; {self.run_by}"

    def forget(self) -> None:
        """Drop the cached prefixes. Only for when no request runs."""
        for prefixes in self.runner.loop.scheduler.prefix_caches:
            prefixes.clear()

    def settle(self, settings: Mapping[str, object]) -> Options:
        return settle(settings, self.defaults, self.engine.vocab_size)

    def settle_reading(self, settings: Mapping[str, object]) -> Options:
        """For a call that chooses no token, so the generation config has no say."""
        return settle(settings, {}, self.engine.vocab_size)

    def read(self, prompt: Prompt | None, options: Options) -> Input:
        """What could never fit is refused before the tokenizer spends time on it."""
        room = max(self.context_length, self.engine.traits.encoder_length)
        require_room("The prompt", [prompt, options.chat_template_kwargs], room)
        return self.inputs(prompt, options, room)

    def prepare(self, prompt: Prompt | None, settings: Mapping[str, object]) -> tuple[Request, ReplyBuilder]:
        return self.prepare_choices(prompt, settings, 1)[0]

    def prepare_choices(
        self, prompt: Prompt | None, settings: Mapping[str, object], count: int, salt: str | None = None
    ) -> list[tuple[Request, ReplyBuilder]]:
        """Each choice of one prompt and seed has noise of its own."""
        options = replace(self.settle(settings), salt=salt)
        given = self.read(prompt, options)
        prediction = self._ids("The prediction", options.prediction, given, options)
        return [self._choice(given, replace(options, choice=choice), prediction) for choice in range(count)]

    def _choice(self, given: Input, options: Options, prediction: list[int]) -> tuple[Request, ReplyBuilder]:
        shape = self._structure.shape(given, options, request_key(options.seed, given.prompt, options.choice))
        if shape.grammar is not None and options.ignore_eos:
            raise ForerunError("A reply under a schema or an enforced tool must end; drop ignore_eos.")
        ends = frozenset(() if options.ignore_eos else self.end_tokens).union(options.stop_token_ids)
        request, builder = self._request(given, options, ends, shape)
        if options.num_beams > 1:
            request.search = BeamSearch(
                Beams(options.num_beams, options.length_penalty, options.early_stopping),
                request.sampler,
                request.max_tokens,
                ends,
                keep_logits=options.logprobs or options.top_logprobs > 0,
            )
        request.draft, request.rule = draft_settings(self.pair, options, prediction), rule(options)
        return request, builder

    def prepare_score(
        self,
        prompt: Prompt | None,
        continuation: str | Sequence[int],
        settings: Mapping[str, object],
        salt: str | None = None,
    ) -> tuple[Request, ReplyBuilder]:
        options = replace(self.settle_reading(settings), salt=salt)
        given = self.read(prompt, options)
        if not isinstance(continuation, Collection):
            raise ForerunError("The continuation must be a string or a list of token ids.")
        scored = self._ids("The continuation", continuation, given, options, self.context_length)
        script = Script([*given.prompt, *scored])
        if len(script.tokens) == len(given.prompt):
            raise ForerunError("The continuation is empty; pass some text or a token id.")
        if len(script.tokens) > self.context_length:
            raise ContextError(
                f"The prompt and the continuation have {len(script.tokens)} tokens, and the context only "
                f"{self.context_length}; shorten them."
            )
        options = replace(options, logprobs=True, max_tokens=len(script.tokens) - len(given.prompt))
        request, builder = self._request(given, options, end_tokens=frozenset(), shape=Shape())
        request.draft, request.rule = script.draft, script.follow
        return request, builder

    def _ids(
        self, name: str, text: str | Collection[int], given: Input, options: Options, limit: float = math.inf
    ) -> list[int]:
        """As they go on from the prompt."""
        require_room(name, text, self.context_length)
        if isinstance(text, str):
            variables = options.template_variables
            text = encode_continuation(
                self.tokenizer,
                given.prompt,
                text,
                is_chat=given.is_chat,
                template_variables=variables,
                limit=limit,
            )
        return in_range(text, self.engine.vocab_size)

    def _request(
        self, given: Input, options: Options, end_tokens: Set[int], shape: Shape
    ) -> tuple[Request, ReplyBuilder]:
        ids, encoder_input, size = given.prompt, given.encoder_input, self.engine.vocab_size
        if (room := self.context_length - len(ids)) <= 0:
            raise ContextError(
                f"The prompt's {len(ids)} tokens leave no room in a context of {self.context_length}; "
                "shorten it."
            )
        max_tokens = min(room, options.max_tokens or _left_of(options.max_length, len(ids)) or room)
        builder = ReplyBuilder(
            self.tokenizer, ids, replace(options, max_tokens=max_tokens), end_tokens, shape
        )
        processors, rules = None, options.processor_config
        if options.min_tokens is not None and (rules or options.min_tokens):
            rules = replace(rules or ProcessorConfig(), min_length=0, min_new_tokens=options.min_tokens)
        if rules is not None:
            ends = [token for token in end_tokens if token < size]
            processors = LogitsProcessors(
                rules, len(ids), max_tokens, ends, encoder_input.tokens if encoder_input else ids
            )
        sampler = Sampler(
            options.sampling,
            options.seed,
            ids,
            size,
            encoder_input,
            processors,
            options.choice,
            shape.grammar,
        )
        request = Request(ids, max_tokens, sampler, builder, encoder_input=encoder_input, blank=given.blank)
        if options.salt is not None:
            opens_turn = given.is_chat and not options.template_variables.get("continue_final_message")
            request.privacy = Privacy(options.salt, self.end_tokens, len(ids), opens_turn)
        return request, builder


def _left_of(max_length: int | None, prompt_length: int) -> int:
    """Nothing, once the prompt is past it: then only the context bounds the reply."""
    return max(0, (max_length or 0) - prompt_length)
