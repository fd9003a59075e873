"""A request's tokens, made into pieces and a reply, and handed from the loop's thread to the caller's."""

import os
import queue
import weakref
from collections.abc import Callable, Set
from typing import Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun import numerics
from forerun.decoding.request import Request, Stats
from forerun.decoding.sampling import log_softmax
from forerun.errors import ForerunError
from forerun.frontend.reply import Piece, Reply, TokenLogprob
from forerun.frontend.structure import Shape
from forerun.settings.call import Options
from forerun.text.parsing.reply_parts import Split
from forerun.text.reply_text import ReplyText
from forerun.text.tokenizer.detokenizer import bytes_in_text
from forerun.text.tokenizer.tokenizer import Tokenizer

Event: TypeAlias = Piece | Reply | BaseException


class ReplyBuilder:
    """The loop's listener. It sends pieces, and last a reply or an error, from the loop's thread."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], options: Options, end_tokens: Set[int], shape: Shape
    ) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.send: Callable[[Event], object] = self.events.put
        self._options = options
        self._end_tokens = end_tokens
        shown = shape.markers if options.skip_special_tokens else tokenizer.special_token_ids
        stop = options.stop if shape.stop is None else shape.stop
        self._text = ReplyText(
            tokenizer, prompt, stop, shown, include_stop=options.include_stop_str_in_output
        )
        self._own_ends = shape.ends
        self._parser = shape.parser
        self._grammar = shape.grammar
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] | None = [] if options.logprobs or options.top_logprobs else None
        self._bytes = None if self._logprobs is None else bytes_in_text(tokenizer)
        self._stopped = False

    @property
    def silent(self) -> Set[int]:
        """The tokens that add nothing to a plain reply's text."""
        return self._text.hidden | (set() if self._options.include_stop_str_in_output else self._end_tokens)

    def token(self, token: int, logits: NDArray[np.float32], guessed: bool) -> bool:
        self._tokens.append(token)
        if self._logprobs is not None:
            self._logprobs.append(self._record(token, logits))
        ended = token in self._end_tokens
        text = self._next_text(token) if self._options.include_stop_str_in_output or not ended else ""
        self._stopped = ended or self._text.stopped
        # Without an end token, nothing but the grammar can tell that its text is complete.
        self._stopped |= bool(self._grammar and self._grammar.follow(self._tokens) and not self._end_tokens)
        if last := self._stopped or len(self._tokens) == self._options.max_tokens:
            text += self._text.finish()
        cut = not ended or token not in self._own_ends or self._was_forced_to_end()
        new = Split(text) if self._parser is None else self._parser.push(text, final=last, cut=cut)
        self._stopped |= self._parser is not None and self._parser.finished
        logprobs = self._logprobs and self._logprobs[-1:]
        self.send(Piece(new.text, [token], guessed, new.reasoning, new.tool_calls, logprobs))
        return self._stopped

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
        rules = self._options.processor_config
        return bool(rules and rules.forced_eos_token_id) and len(self._tokens) == self._options.max_tokens

    def end(self, outcome: Stats | BaseException) -> None:
        if isinstance(outcome, BaseException):
            self.send(outcome)
        elif self._stopped or len(self._tokens) == self._options.max_tokens:
            self.send(self._reply(outcome))
        else:
            self.send(ForerunError("The model was closed before the reply had ended; load it again."))

    def _reply(self, stats: Stats) -> Reply:
        options = self._options
        reason: Literal["stop", "length", "tool_calls"] = "length"
        if (
            self._stopped
            and not self._was_forced_to_end()
            and not (self._parser and self._parser.parts.unfinished)
        ):
            reason = "tool_calls" if self._parser and self._parser.parts.called else "stop"
        whole = self._parser.whole if self._parser else Split(self._text.text)
        exact = options.lenience == 1 or not options.speculate
        return Reply(
            whole.text,
            self._tokens,
            self._logprobs,
            reason,
            options.seed,
            stats,
            whole.reasoning,
            whole.tool_calls,
            exact,
        )

    def _record(self, token: int, logits: NDArray[np.float32]) -> TokenLogprob:
        logprobs = log_softmax(logits)

        def entry(token: int, top: list[TokenLogprob]) -> TokenLogprob:
            data = self._bytes(token) if self._bytes else b""
            name = data.decode(errors="backslashreplace")
            return TokenLogprob(token, name, float(logprobs[token]), top, list(data))

        best = numerics.best(logits, min(self._options.top_logprobs, len(logits)))
        return entry(token, [entry(each, []) for each in best])


class Stream:
    """Yields a reply's pieces, and then has `.reply`. Closing, dropping or Ctrl-C cancels the request."""

    def __init__(self, request: Request, builder: ReplyBuilder, model: object) -> None:
        self._events = builder.events
        self._model = model  # which would close itself if it were dropped
        self._process = os.getpid()
        self._reply: Reply | None = None
        self._cancel = weakref.finalize(self, _cancel, request, builder)

    @property
    def reply(self) -> Reply:
        if self._reply is None:
            raise ForerunError("This stream has no reply; read it to its end first.")
        return self._reply

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        if not self._cancel.alive:
            raise StopIteration
        try:
            return self._next_piece()
        except BaseException:
            # A notebook keeps the traceback of a Ctrl-C, and with it this stream.
            self.close()
            raise

    def _next_piece(self) -> Piece:
        if self._process != os.getpid():
            raise ForerunError("This stream was started before the process forked; start another here.")
        match self._events.get():
            case Piece() as piece:
                return piece
            case Reply() as reply:
                self._reply = reply
                raise StopIteration
            case error:
                try:
                    raise error
                finally:
                    del error  # A cycle with its traceback would keep a closed model's weights.

    def close(self) -> None:
        self._cancel()
        self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _cancel(request: Request, builder: ReplyBuilder) -> None:
    request.cancelled = True
    builder.events.put(StopIteration())  # wakes a reader in another thread
