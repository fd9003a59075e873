"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence
from itertools import compress


class StopStrings:
    """Lets text through up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.matched = False
        self._stop = tuple(stop)
        self._held = ""  # between calls, shorter than the longest stop string
        self._visible: list[bool] = []  # one for each held character

    def push(self, text: str, *, visible: bool) -> str:
        """The text that is now safe to show. Text that is not `visible` can match, but never comes out."""
        if self.matched:
            return ""
        self._held += text
        self._visible += [visible] * len(text)
        starts = [start for stop in self._stop if (start := self._held.find(stop)) >= 0]
        self.matched = bool(starts)
        return self._release(min(starts) if starts else self._safe_length())

    def flush(self) -> str:
        """What was held back for a match that did not come."""
        return "" if self.matched else self._release(len(self._held))

    def _safe_length(self) -> int:
        for start in range(len(self._held)):
            tail = self._held[start:]
            if any(stop.startswith(tail) for stop in self._stop):
                return start
        return len(self._held)

    def _release(self, length: int) -> str:
        text = "".join(compress(self._held[:length], self._visible))
        self._held, self._visible = self._held[length:], self._visible[length:]
        return text
