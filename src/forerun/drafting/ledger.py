"""What speculation has gained or lost one request so far. Time is counted in passes of plain decoding."""

import math

from forerun.decoding.request import Request

# A reply may fall behind plain decoding by one pass, plus this share of its time.
_FIRST_CREDIT, _TOLERANCE = 1.0, 0.02
_FIRST_HORIZON, _LONGEST_HORIZON = 32, 128  # tokens
_TOKENS_OF_SPEECH = 3.5  # in a second
_KEEP = 0.9  # of the past, at each round


class Ledger:
    def __init__(self, request: Request) -> None:
        self._encoder_input = request.encoder_input
        self._tokens, self._passes = 0, 0.0
        self._expected_tokens, self._recent_passes = 2.0, 1.0
        self.idle_passes = 0.0  # since the draft model last ran for it

    @property
    def speedup(self) -> float:
        """Over plain decoding, as the last rounds promised it."""
        return max(1.0, self._expected_tokens / self._recent_passes)

    @property
    def credit(self) -> float:
        """What its next round may cost beyond a plain pass, even if every draft token is rejected."""
        return _FIRST_CREDIT + (1 + _TOLERANCE) * self._tokens - self._passes

    @property
    def horizon(self) -> int:
        """How many more tokens to count on. A reply that has gone on for long will go on for longer."""
        if self._encoder_input is None:
            return _FIRST_HORIZON + 2 * self._tokens
        # A translation, a summary or a transcript is about as long as what it is made from.
        length = len(self._encoder_input.tokens) + self._encoder_input.seconds * _TOKENS_OF_SPEECH
        return math.ceil(min(length, _LONGEST_HORIZON))

    def spend(self, passes: float, prefill: float, expected_tokens: float, used_model: bool) -> None:
        """A round's cost. The draft model's `prefill` among it will not come again."""
        self._passes += passes
        self._expected_tokens = _KEEP * self._expected_tokens + expected_tokens
        self._recent_passes = _KEEP * self._recent_passes + max(1.0, passes - prefill)
        self.idle_passes = 0.0 if used_model else self.idle_passes + passes

    def earn(self, tokens: int) -> None:
        self._tokens += tokens
