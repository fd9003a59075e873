"""One model's compiled grammars. llguidance is imported, and the vocabulary indexed, for the first."""

import threading
from collections.abc import Callable, Set
from functools import lru_cache
from typing import TYPE_CHECKING

from forerun.settings.call import Options
from forerun.text.grammar.wanted import Wanted
from forerun.text.parsing.response_format import ResponseFormat
from forerun.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from forerun.text.grammar.matcher import Grammar, Vocabulary

_CACHED_GRAMMARS = 8


class Grammars:
    """Several threads may call it at once."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: Set[int], markers: Set[int]) -> None:
        self._tokenizer, self._vocab_size, self._ends, self._markers = tokenizer, vocab_size, ends, markers
        self._lock = threading.Lock()
        self._vocabulary: Vocabulary | None = None
        # By key: a lock, so that requests which arrive together compile it once, and then its grammar.
        self._compiled: Callable[[str], tuple[threading.Lock, list[Grammar]]]
        self._compiled = lru_cache(_CACHED_GRAMMARS)(lambda key: (threading.Lock(), []))

    def of_json(self, wanted: Wanted, form: ResponseFormat) -> "Grammar":
        from forerun.text.grammar.lark import lark

        ends = {self._tokenizer.spelling(token) or "" for token in self._ends}
        return self._cached("schema", (wanted, form), lambda: lark(wanted, form, ends))

    def of_answer(self, options: Options, *, after_space: bool) -> "Grammar":
        """From the call's `regex` or `grammar`."""
        from forerun.text.grammar.user_grammars import alone, of_grammar, of_regex

        subject, read = ("regex", of_regex) if options.regex else ("grammar", of_grammar)
        text = options.regex or options.grammar or ""
        return self._cached(subject, (text, after_space), lambda: alone(read(text), after_space=after_space))

    def of_preamble(self, form: ResponseFormat, inside: str | None, *, may_think: bool) -> "Grammar":
        from forerun.text.grammar.lark import preamble

        lark = preamble(form, inside, may_think=may_think)
        return self._cached("model's format", lark, lambda: lark).without_ends()

    def _cached(self, subject: str, key: object, source: Callable[[], str]) -> "Grammar":
        from forerun.text.grammar.matcher import Grammar, Vocabulary

        with self._lock:
            vocabulary = self._vocabulary = self._vocabulary or Vocabulary(
                self._tokenizer, self._vocab_size, self._ends, self._markers
            )
            # Unlike equality, the text tells 1 from true, and one order of properties from another.
            lock, compiled = self._compiled(repr((subject, key)))
        with lock:
            if not compiled:
                compiled.append(Grammar(vocabulary, source(), subject))
        return compiled[0]
