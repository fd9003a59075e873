"""What speculation has gained or lost one request so far. Time is counted in passes of plain decoding."""

# A reply may fall behind plain decoding by half a pass, plus this share of its time.
_FIRST_CREDIT, _TOLERANCE = 0.5, 0.02
_KEEP = 0.9  # of the past, at each round


class Ledger:
    def __init__(self) -> None:
        self._tokens, self._passes = 0, 0.0
        self._expected_tokens, self._recent_passes = 2.0, 1.0
        self.idle_passes = 0.0  # since the draft model last ran for it

    @property
    def speedup(self) -> float:
        """Over plain decoding, as the last rounds promised it."""
        return max(1.0, self._expected_tokens / self._recent_passes)

    @property
    def saved(self) -> float:
        return self._tokens - self._passes

    @property
    def credit(self) -> float:
        """What its next round may cost beyond a plain pass, even if every draft token is rejected."""
        return _FIRST_CREDIT + _TOLERANCE * self._tokens + self.saved

    def spend(self, passes: float, prefill: float, expected_tokens: float, used_model: bool) -> None:
        """A round's cost. The draft model's `prefill` among it will not come again."""
        self._passes += passes
        self._expected_tokens = _KEEP * self._expected_tokens + expected_tokens
        self._recent_passes = _KEEP * self._recent_passes + max(1.0, passes - prefill)
        self.idle_passes = 0.0 if used_model else self.idle_passes + passes

    def earn(self, tokens: int) -> None:
        self._tokens += tokens
