"""From a call's `schema`, `tools` and `thinking` to its grammar and the parser of its reply."""

import threading
from collections.abc import Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forerun.api.inputs import Input
from forerun.api.schemas import named
from forerun.api.settings import Options
from forerun.errors import ForerunError, needs_extra
from forerun.text.lark import Wanted, lark
from forerun.text.reply_parser import ReplyParser
from forerun.text.response_format import Region, ResponseFormat, response_format
from forerun.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from forerun.text.grammar import Grammar, Vocabulary

# The tokens at a prompt's end that may belong to the assistant's turn.
_TAIL = 128
_UNMARKED = ResponseFormat({"text": Region(None, None)})


@dataclass(frozen=True)
class Shape:
    """One request's. With the defaults, a reply is its very text."""

    parser: ReplyParser | None = None
    grammar: "Grammar | None" = None
    markers: Set[int] = frozenset()  # the special tokens that count as text


class Structure:
    """One model's. Several threads may call it at once."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Set[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, end_tokens
        self._format = response_format(tokenizer.response_template, tokenizer.chat_template)
        specials = {token: tokenizer.spelling(token) for token in tokenizer.special_token_ids - end_tokens}
        self._markers = {token for token, text in specials.items() if text and text in self._format.source}
        self._lock = threading.Lock()
        self._vocabulary: Vocabulary | None = None
        self._last: tuple[str, Grammar] | None = None  # choices and batches bring one schema many times

    def shape(self, given: Input, options: Options, key: int) -> Shape:
        if options.offered_tools and not given.is_chat:
            raise ForerunError("Tools need a chat template; give a chat model text or messages, without raw.")
        if not given.is_chat and options.schema is None:
            return Shape()
        form, choice = self._format if given.is_chat else _UNMARKED, named(options.tool_choice)
        functions = [tool["function"] for tool in options.offered_tools]
        required = choice is not None or options.tool_choice == "required"
        schema = None if required else options.schema
        parser = ReplyParser(
            form,
            form.opening(self._tokenizer.decode(given.prompt[-_TAIL:], skip_special_tokens=False)),
            {function["name"]: function.get("parameters") or {} for function in functions},
            key=key,
            one_call=not options.parallel_tool_calls,
            is_json=schema is not None,
        )
        if schema is None and not required:
            return Shape(parser, None, self._markers)
        wanted = Wanted(
            schema,
            [function for function in functions if choice in (None, function["name"])],
            several=options.parallel_tool_calls and choice is None,
            may_think=not parser.marked and self._thinks(options),
            inside=parser.inside,
        )
        ends = {self._tokenizer.spelling(token) or "" for token in self._end_tokens}
        return Shape(
            parser if given.is_chat else None, self._grammar(lark(wanted, form, ends)), self._markers
        )

    def _thinks(self, options: Options) -> bool:
        """A model that has never learnt to think must not find that way around its schema."""
        if options.thinking is not None:
            return options.thinking
        template, think = self._tokenizer.chat_template, self._format.think
        return (
            self._format.anchor is not None
            or len(self._tokenizer.encode(think, add_special_tokens=False)) == 1
            # Less its first letter, the marker is in the closing one too.
            or (template is not None and template.mentions(think[1:]))
        )

    def _grammar(self, text: str) -> "Grammar":
        with needs_extra("server", "A schema or an enforced tool call"):
            from forerun.text.grammar import Grammar, Vocabulary
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(
                    self._tokenizer, self._vocab_size, self._end_tokens, self._markers
                )
        last = self._last
        if last is None or last[0] != text:
            last = self._last = text, Grammar(self._vocabulary, text)
        return last[1].copy()
