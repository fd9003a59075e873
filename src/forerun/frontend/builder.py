"""A request's tokens into pieces and a reply."""

from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from forerun import numerics
from forerun.decoding.choices import ChoiceSearch, Chosen
from forerun.decoding.processors import Grammar
from forerun.decoding.request import Stats
from forerun.decoding.sampling import log_softmax
from forerun.decoding.trace import Tracer
from forerun.errors import ForerunError, users_function
from forerun.frontend.job import Job
from forerun.frontend.reply import (
    DraftMarks,
    Event,
    PackedTop,
    Piece,
    Reply,
    ReplySoFar,
    TokenLogprob,
    logprob_record,
)
from forerun.text.grammar.answer import Answer
from forerun.text.parsing.reply_parts import Parser, Split
from forerun.text.reply_text import ReplyText
from forerun.text.tokenizer.tokenizer import Tokenizer


class ReplyBuilder:
    """A request's listener. It sends pieces, and last a reply or an error, from the loop's thread."""

    def __init__(
        self,
        job: Job,
        tokenizer: Tokenizer,
        token_bytes: Callable[[int], bytes] | None,
        parser: Parser | None,
        grammar: Grammar | None,
        choices: ChoiceSearch | None,
        send: Callable[[Event], object],
    ) -> None:
        """`token_bytes` is for the log-probabilities, if the job has them."""
        options, shape = job.options, job.shape
        self._options, self._max_tokens, self._end_tokens = options, job.max_tokens, job.end_tokens
        self._token_bytes, self._parser, self._grammar, self._send = token_bytes, parser, grammar, send
        self._text = ReplyText(
            tokenizer,
            job.text_before,
            options.stop if shape.stop is None else shape.stop,
            job.shown_tokens(tokenizer.special_token_ids),
            include_stop=options.include_stop_str_in_output,
        )
        self._own_ends, self._exact = shape.ends, job.exact
        self._gap, self._choices = shape.gap, choices
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        self._marks = DraftMarks()
        self.tracer: Tracer | None = None
        self._stopped = False
        # Of the thinking's tokens: all, those up to its last word, and those whose text has been sent.
        self._in_thinking = self._in_words = self._reasoning_tokens = 0

    def token(self, token: int, logits: NDArray[np.float32], drafted: bool) -> bool:
        self._tokens.append(token)
        if self._token_bytes is not None:
            self._logprobs.append(self._record(token, logits, self._token_bytes))
        chosen = self._choices and self._choices.chosen
        new = self._read_choice(chosen) if chosen else self._read(token)
        logprobs = self._logprobs[-1:] or None
        self._marks.add(piece := Piece(new.text, [token], drafted, new.reasoning, new.tool_calls, logprobs))
        self._send(piece)
        return self._stopped

    def _read(self, token: int) -> Split:
        ended = token in self._end_tokens
        text = self._next_text(token) if self._options.include_stop_str_in_output or not ended else ""
        self._stopped = ended or self._text.stopped
        # Without an end token, nothing but the grammar can tell that its text is complete.
        self._stopped |= bool(self._grammar and self._grammar.follow(self._tokens) and not self._end_tokens)
        if last := self._stopped or len(self._tokens) == self._max_tokens:
            text += self._text.finish()
        cut = not ended or token not in self._own_ends or self._was_forced_to_end()
        new = Split(text) if self._parser is None else self._parse(self._parser, text, last, cut)
        self._stopped |= self._parser is not None and self._parser.finished
        if self._is_told_to_stop() and not self._stopped:
            self._stopped, new = True, new if last else self._with_rest(new)
        return new

    def _read_choice(self, chosen: Chosen) -> Split:
        """The text is the caller's own, and comes whole or not at all."""
        assert self._parser is not None
        assert self._options.choices is not None
        self._stopped = len(self._tokens) == chosen.reply_length
        text = self._options.choices[chosen.choice] * self._stopped
        return self._parser.parts.answer_verbatim(text, final=self._stopped)

    def _is_told_to_stop(self) -> bool:
        if (test := self._options.stop_when) is None:
            return False
        whole, logprobs = self._whole(), list(self._logprobs) or None
        so_far = ReplySoFar(whole.text, list(self._tokens), logprobs, whole.reasoning, whole.tool_calls)
        with users_function("stop_when", "the reply so far, with .text and .token_ids"):
            return bool(test(so_far)) and len(self._tokens) >= (self._options.min_tokens or 0)

    def _with_rest(self, new: Split) -> Split:
        """Adds the text that was held back, as when `max_tokens` ends the reply."""
        rest = Split(self._text.finish())
        if self._parser is not None:
            rest = self._push(self._parser, rest.text, last=True, cut=True)
        if rest.reasoning:
            self._reasoning_tokens = self._in_words
        return Split(new.text + rest.text, new.reasoning + rest.reasoning, new.tool_calls + rest.tool_calls)

    def _whole(self) -> Split:
        return self._parser.parts.whole if self._parser else Split(self._text.text)

    def _push(self, parser: Parser, text: str, *, last: bool, cut: bool) -> Split:
        if isinstance(self._grammar, Answer) and self._grammar.start is not None:
            gap = self._gap if len(self._tokens) == 1 else ""
            return parser.parts.answer_verbatim(text.removeprefix(gap), final=last)
        return parser.push(text, final=last, cut=cut)

    def _parse(self, parser: Parser, text: str, last: bool, cut: bool) -> Split:
        was_thinking = parser.inside == "reasoning"
        new = self._push(parser, text, last=last, cut=cut)
        self._in_thinking += parser.inside == "reasoning" if was_thinking else bool(new.reasoning)
        if text.strip():
            self._in_words = self._in_thinking
        # Text that the parser holds back may turn out to be a marker or a call.
        if new.reasoning:
            self._reasoning_tokens = self._in_words
        return new

    def _next_text(self, token: int) -> str:
        parser = self._parser
        self._text.stops.armed = len(self._tokens) > (self._options.min_tokens or 0)
        if parser is None:
            return self._text.push(token)
        parser.stops.armed = self._text.stops.armed
        # Hiding a special token in a call would change an argument.
        return self._text.push(token, verbatim=parser.in_call and token not in self._own_ends)

    def _was_forced_to_end(self) -> bool:
        """An end token that the checkpoint forces at the limit still ends a reply that was cut off."""
        config = self._options.processor_config
        return bool(config and config.forced_eos_token_id) and len(self._tokens) == self._max_tokens

    def end(self, outcome: Stats | BaseException) -> None:
        if isinstance(outcome, BaseException):
            self._send(outcome)
        elif self._stopped or len(self._tokens) == self._max_tokens:
            self._send(self._reply(outcome))
        else:
            self._send(ForerunError("The model was closed before the reply had ended; load it again."))

    def _reply(self, stats: Stats) -> Reply:
        options, parser = self._options, self._parser
        reason: Literal["stop", "length", "tool_calls"] = "length"
        if self._stopped and not self._was_forced_to_end() and not (parser and parser.parts.unfinished):
            reason = "tool_calls" if parser and parser.parts.called else "stop"
        whole = self._whole()
        reply = Reply(
            whole.text,
            self._tokens,
            self._logprobs or None,
            reason,
            options.seed,
            replace(stats, reasoning_tokens=self._reasoning_tokens),
            whole.reasoning,
            whole.tool_calls,
            self._exact,
            (parser.stops.match if parser else None) or self._text.stops.match,
            None if self.tracer is None else list(self.tracer.rounds),
        )
        return self._marks.mark(reply)

    def _record(self, token: int, logits: NDArray[np.float32], data: Callable[[int], bytes]) -> TokenLogprob:
        logprobs = log_softmax(logits)
        best = numerics.best(logits, min(self._options.top_logprobs, len(logits)))
        top: list[TokenLogprob] | PackedTop = []
        if best:
            top = PackedTop(array("i", best), array("d", logprobs[best].tolist()), [*map(data, best)])
        return logprob_record(token, float(logprobs[token]), data(token), top)
