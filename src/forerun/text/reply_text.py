"""A reply's text, built as its tokens arrive."""

from collections.abc import Sequence, Set

from forerun.text.parsing.stop_strings import StopStrings
from forerun.text.tokenizer.detokenizer import Detokenizer
from forerun.text.tokenizer.tokenizer import Tokenizer


class ReplyText:
    """Turns generated tokens into pieces with no broken character, special token or stop string.

    The reply stops at the first token that completes a stop string. If that token completes several,
    the text ends before the one that starts earliest.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str],
        markers: Set[int] = frozenset(),
        *,
        include_stop: bool = False,
    ) -> None:
        """`markers` are the special tokens that stay in the text, such as those that a parser needs."""
        self._tokenizer = tokenizer
        self.hidden = tokenizer.special_token_ids - markers
        self._detokenizer = Detokenizer(tokenizer, prompt_ids, self.hidden)
        self.stops = StopStrings(stop, include=include_stop)
        self._pieces: list[str] = []

    @property
    def stopped(self) -> bool:
        """Whether a stop string has matched. Later tokens add nothing."""
        return self.stops.matched

    @property
    def text(self) -> str:
        """All that `push` and `finish` have returned."""
        return "".join(self._pieces)

    def push(self, token: int, *, verbatim: bool = False) -> str:
        """The text that is now safe to show. If `verbatim`, any special token is text."""
        if token in self.hidden:
            piece = self.stops.push(self._tokenizer.spelling(token) or "", visible=verbatim)
        else:
            piece = self.stops.push(self._detokenizer.push(token), visible=True)
        self._pieces.append(piece)
        return piece

    def finish(self) -> str:
        """What was held back, less an unfinished character."""
        piece = self.stops.flush()
        self._pieces.append(piece)
        return piece
