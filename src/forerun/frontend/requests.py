"""A job into a request for the loop, with all the state that its reply needs."""

from collections.abc import Callable
from functools import cached_property

from forerun.decoding.beam import Beams, BeamSearch
from forerun.decoding.choices import ChoiceSearch
from forerun.decoding.noise import request_key
from forerun.decoding.privacy import Privacy
from forerun.decoding.processors import LogitsProcessors
from forerun.decoding.request import Request
from forerun.decoding.sampling import Sampler
from forerun.decoding.scoring import Script
from forerun.decoding.trace import Tracer
from forerun.frontend.builder import ReplyBuilder
from forerun.frontend.job import Job
from forerun.frontend.reply import Event
from forerun.frontend.scores import TreeRecords
from forerun.frontend.speculation import rule
from forerun.frontend.user_functions import on_arrays
from forerun.loaded import Started
from forerun.text.grammar.answer import Answer
from forerun.text.parsing import harmony
from forerun.text.tokenizer.detokenizer import bytes_in_text


class Requests:
    """One model's."""

    def __init__(self, target: Started) -> None:
        self._tokenizer, self._turn_ends = target.tokenizer, target.end_tokens
        self._vocab_size = target.engine.vocab_size
        self._runs_trees = target.engine.traits.draft_shapes == "trees"
        # Harmony ends a message with a token that ends no reply.
        if harmony.is_harmony(self._tokenizer.chat_template) and harmony.END in self._tokenizer.added_tokens:
            self._turn_ends |= {self._tokenizer.added_tokens[harmony.END]}

    @cached_property
    def _token_bytes(self) -> Callable[[int], bytes]:
        return bytes_in_text(self._tokenizer)

    def make(self, job: Job, send: Callable[[Event], object]) -> Request:
        """`send` gets its pieces, and last its reply or its error, in the loop's thread."""
        given, options, shape = job.input, job.options, job.shape
        ids, encoder_input = given.prompt, given.encoder_input
        budget = shape.budget() if shape.budget else None
        grammar = shape.grammar(budget) if shape.grammar else None
        parser = shape.parser(request_key(options.seed, ids, job.choice)) if shape.parser else None
        token_bytes = self._token_bytes if job.logprobs_per_token else None
        sampler = Sampler(
            options.sampling,
            options.seed,
            ids,
            self._vocab_size,
            encoder_input,
            self._processors(job),
            job.choice,
            grammar,
            budget,
            [*map(on_arrays, options.logits_processors)],
        )
        choices = None
        if shape.choices is not None:
            is_due = grammar.begins_with if isinstance(grammar, Answer) else None
            choices = ChoiceSearch(shape.choices, options.sampling, sampler.key, self._runs_trees, is_due)
        builder = ReplyBuilder(job, self._tokenizer, token_bytes, parser, grammar, choices, send)
        request = Request(ids, job.max_tokens, sampler, builder, job.draft, rule(options))
        request.encoder_input, request.blank, request.end_tokens = encoder_input, given.blank, job.end_tokens
        request.choices = choices
        if choices and not grammar:  # No token comes before the choice, so nothing is drafted.
            request.draft = None
        if job.scored:
            script = Script([*ids, *job.scored])
            request.draft, request.rule = script.draft, script.follow
        elif job.score_tree is not None:
            request.score_tree, request.listener = job.score_tree, TreeRecords(job, self._token_bytes, send)
        elif options.num_beams > 1:
            beams = Beams(options.num_beams, options.length_penalty, options.early_stopping)
            keep_logits = job.logprobs_per_token > 0
            request.search = BeamSearch(beams, sampler, job.max_tokens, job.end_tokens, keep_logits)
        if options.trace:
            request.tracer = builder.tracer = Tracer(self._token_bytes)
        if options.salt is not None:
            opens_turn = given.is_chat and not options.template_variables.get("continue_final_message")
            request.privacy = Privacy(options.salt, self._turn_ends, len(ids), opens_turn)
        return request

    def _processors(self, job: Job) -> LogitsProcessors | None:
        given, config = job.input, job.options.processor_config
        if config is None:
            return None
        ends = [token for token in job.end_tokens if token < self._vocab_size]
        encoder_tokens = given.encoder_input.tokens if given.encoder_input else given.prompt
        return LogitsProcessors(config, len(given.prompt), job.max_tokens, ends, encoder_tokens)
