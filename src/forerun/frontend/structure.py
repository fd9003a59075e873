"""From a call's constraint, `tools` and `thinking` to its reply's grammar, thinking budget and parser."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import TYPE_CHECKING

from forerun.decoding import processors
from forerun.errors import ForerunError
from forerun.frontend.choices import MAX_CHOICE_TOKENS, spellings
from forerun.frontend.grammars import Grammars
from forerun.frontend.inputs import Input
from forerun.frontend.no_calls import call_bans
from forerun.frontend.restarting import Restarting
from forerun.frontend.thinking import Thinking
from forerun.settings.call import Options
from forerun.settings.schemas import named
from forerun.text.chat.conversation import continues, reply_gap
from forerun.text.grammar.answer import Answer
from forerun.text.grammar.wanted import Wanted
from forerun.text.parsing.model_format import UNMARKED, response_format
from forerun.text.parsing.reply_parts import Parser, ReplyParts
from forerun.text.parsing.response_format import TAG, ResponseFormat
from forerun.text.parsing.stop_strings import StopStrings
from forerun.text.thinking_budget import ThinkingBudget
from forerun.text.tokenizer.detokenizer import drops_first_space
from forerun.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from forerun.text.grammar.matcher import Grammar

# The tokens at a prompt's end that may belong to the assistant's turn.
_TAIL = 128
_CACHED_CHOICES = 64  # by list, and by how the prompt ends


@dataclass(frozen=True)
class Shape:
    """Makes the parser, grammar and budget of each choice. By default a reply is plain text."""

    parser: Callable[[int], Parser] | None = None  # from the request's key
    grammar: Callable[[ThinkingBudget | None], processors.Grammar] | None = None
    markers: Set[int] = frozenset()  # the special tokens that count as text
    ends: Set[int] = frozenset()  # those with which the model itself ends a reply
    stop: Sequence[str] | None = None  # the stop strings that match anywhere, if the parser has the others
    budget: Callable[[], ThinkingBudget] | None = None
    choices: Mapping[tuple[int, ...], int] | None = None  # each one's index, by its spellings
    gap: str = ""  # what the reply's first token has before the text


class Structure:
    """Makes the shapes of one model's replies. Several threads may call it at once."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Set[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, end_tokens
        self._format = response_format(tokenizer.response_template, tokenizer.chat_template)
        specials = {token: tokenizer.spelling(token) for token in tokenizer.special_token_ids - end_tokens}
        self._markers = {token for token, text in specials.items() if text and text in self._format.spellings}
        self._specials = "".join(f"\0{tokenizer.spelling(token)}" for token in tokenizer.special_token_ids)
        self._thinking = Thinking(tokenizer, self._format, self._markers, end_tokens, vocab_size)
        self._call_bans = cache(partial(call_bans, self._format, tokenizer))
        self._grammars = Grammars(tokenizer, vocab_size, end_tokens, self._markers)
        self._spellings = lru_cache(_CACHED_CHOICES)(partial(spellings, tokenizer, vocab_size))

    def shape(self, given: Input, options: Options, max_tokens: int) -> Shape:
        if options.offered_tools and not given.is_chat:
            raise ForerunError("Tools need a chat template; give a chat model text or messages, without raw.")
        if not given.is_chat:
            self._thinking.require_no_budget(options)
        if options.choices or options.regex or options.grammar:
            return self._verbatim(given, options, max_tokens)
        if not given.is_chat and options.schema is None:
            return Shape()
        functions, choice = [tool["function"] for tool in options.offered_tools], named(options.tool_choice)
        tools = {function["name"]: function.get("parameters") or {} for function in functions}
        form = self._format.naming(tools) if given.is_chat else UNMARKED
        required = choice is not None or options.tool_choice == "required"
        schema = None if required else options.schema
        opening = self._opening(form, given)
        anywhere = [each for each in options.stop if self._is_markup(each)]

        def new_parser(key: int) -> Parser:
            parts = ReplyParts(
                tools,
                key=key,
                one_call=not options.parallel_tool_calls or choice is not None,
                is_json=schema is not None,
                stops=_answer_stops(options, anywhere),
            )
            return form.parser(parts, opening + given.begun)

        parser, grammar, lazy = new_parser(0), None, schema is None and not required
        budget = self._thinking.budget(options, form, opening + given.begun, enforced=not lazy)
        if not lazy or any(function.get("strict") for function in functions):
            begun = given.begun
            start = form.parser(opening=opening)
            # Harmony's grammar starts with the turn, since a continued message may differ even in its header.
            if form.is_harmony:
                begun, start = opening + begun, form.parser()
            # Whatever the prompt has said so far, a call can follow it.
            elif required and parser.parts.has_answered and parser.inside is None:
                begun, start = "", parser
            thinks = self._thinking.is_allowed(options) or bool(
                form.think and begun.lstrip().startswith(form.think)
            )
            wanted = Wanted(
                schema,
                [function for function in functions if choice in (None, function["name"])],
                several=options.parallel_tool_calls and choice is None,
                may_think=thinks and not start.parts.marked and not start.parts.has_answered,
                inside=start.inside,
                lazy=lazy,
            )
            compiled = self._grammars.of_json(wanted, form)
            if (whole := compiled.continuing(begun, options.stop_token_ids)) is None:
                raise ForerunError(
                    "The message under continue_final_message does not start a reply that fits the schema or "
                    "the tools, with JSON on one line as json.dumps writes it; correct it, or drop them."
                )
            answer = None
            if budget and (markers := self._thinking.markers):
                no_thought = form.think * (start.inside != "reasoning") + markers.closing
                answer = compiled.continuing(no_thought, options.stop_token_ids)
            # A grammar that has no answer after the thinking allows no thinking.
            grammar, budget = partial(_for_new_reply, whole, answer), budget if answer else None
        if not given.is_chat:
            return Shape(None, grammar, self._markers)
        return Shape(new_parser, grammar, self._markers, self._end_tokens, anywhere, budget)

    def _verbatim(self, given: Input, options: Options, max_tokens: int) -> Shape:
        """Under `choices`, `regex` or `grammar`. Only a preamble is parsed, and the answer is kept whole."""
        form = self._format if given.is_chat else UNMARKED
        opening = self._opening(form, given) + given.begun
        preamble, budget = self._preamble(form, opening, options) if given.is_chat else None, None
        if preamble is not None:
            budget = self._thinking.budget(options, form, opening, enforced=True)
        starts_turn = given.is_chat and preamble is None and not continues(options.template_variables)
        choices, grammar, gap = None, None, ""
        if options.choices:
            room, before = min(max_tokens, MAX_CHOICE_TOKENS), tuple(given.prompt[-2:])
            choices = self._spellings(options.choices, before, given.is_chat, starts_turn, room)
        else:
            gap = " " * (starts_turn and self._replies_start_with_space)
            after_space = bool(gap) or drops_first_space(self._tokenizer, given.prompt)
            compiled = self._grammars.of_answer(options, after_space=after_space)
            grammar = compiled.continuing("", options.stop_token_ids)
            if not given.is_chat:
                return Shape(None, partial(_new_answer, None, grammar), self._markers)
        anywhere = [each for each in options.stop if self._is_markup(each)]

        def new_parser(key: int) -> Parser:
            return form.parser(ReplyParts(stops=_answer_stops(options, anywhere)), opening)

        answer = partial(_new_answer, preamble, grammar) if preamble or grammar else None
        return Shape(new_parser, answer, self._markers, self._end_tokens, anywhere, budget, choices, gap)

    def _preamble(self, form: ResponseFormat, opening: str, options: Options) -> "Grammar | None":
        """None if the answer comes at once."""
        start = form.parser(opening=opening)
        if start.parts.has_answered or start.inside == "text":
            return None
        may_think = bool(form.think) and self._thinking.is_allowed(options) and not start.parts.marked
        if not (may_think or start.inside == "reasoning" or form.openers("text")):
            return None
        return self._grammars.of_preamble(form, start.inside, may_think=may_think)

    @cached_property
    def _replies_start_with_space(self) -> bool:
        return (template := self._tokenizer.chat_template) is not None and reply_gap(template) == " "

    def with_bans(self, given: Input, options: Options) -> Options:
        if not given.bans_calls:
            return options
        thinks = self._thinking.is_trained and options.thinking is not False
        if (bans := self._call_bans(thinks)) is None:
            return options
        firsts = () if options.continue_final_message else bans.begin_suppress_tokens
        return options.banning(bad_words_ids=bans.bad_words_ids, begin_suppress_tokens=firsts)

    def _opening(self, form: ResponseFormat, given: Input) -> str:
        """What the template has written of the reply, before any message that it continues."""
        tail = given.prompt[-_TAIL - len(given.begun.encode()) :]
        text = self._tokenizer.decode(tail, skip_special_tokens=False)
        return form.opening(text.removesuffix(given.begun)) if text.endswith(given.begun) else ""

    def _is_markup(self, stop: str) -> bool:
        """Whether a stop string spells a marker or a special token, and so must match outside the answer."""
        tags = TAG.findall(stop)
        starts_a_special = len(stop) > 1 and f"\0{stop}" in self._specials
        return starts_a_special or any(tag in self._format.spellings or tag in self._specials for tag in tags)


def _answer_stops(options: Options, anywhere: Sequence[str]) -> StopStrings:
    own = [each for each in options.stop if each not in anywhere]
    return StopStrings(() if options.choices else own, include=options.include_stop_str_in_output)


def _new_answer(
    preamble: "Grammar | None", grammar: "Grammar | None", budget: ThinkingBudget | None
) -> Answer:
    return Answer(preamble and preamble.for_new_reply(), grammar and grammar.for_new_reply())


def _for_new_reply(
    whole: "Grammar", answer: "Grammar | None", budget: ThinkingBudget | None
) -> processors.Grammar:
    grammar = whole.for_new_reply()
    return Restarting(grammar, answer.for_new_reply(), budget) if answer and budget else grammar
