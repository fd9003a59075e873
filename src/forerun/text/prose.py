"""The thinking or the answer, without the whitespace around the markers."""

from forerun.text.stop_strings import StopStrings


class Prose:
    """Whitespace beside a marker is markup, so it matches no stop string unless text follows it."""

    def __init__(self, stops: StopStrings) -> None:
        self.started = False
        self.after_marker = True
        self._stops = stops
        self._leading = self._trailing = ""

    def skip(self, text: str) -> None:
        """Text that the prompt has written."""
        if text.strip():
            self.started, self.after_marker = True, False

    def push(self, text: str, *, trim_start: bool, trim_end: bool) -> str:
        if self.after_marker and not text.strip():
            self._leading += text
            return ""
        text, self._leading = self._leading + text, ""
        text = text.lstrip() if trim_start and not self.started else text
        self.started, self.after_marker = True, False
        text = self._trailing + self._stops.push(text, visible=True)
        shown = text.rstrip() if trim_end and not (self._stops.matched and self._stops.include) else text
        self._trailing = text[len(shown) :]
        return shown

    def finish(self, *, trim_end: bool) -> str:
        if trim_end:
            return (self._trailing + self._stops.flush()).rstrip()
        return self._trailing + self._stops.push(self._leading, visible=True) + self._stops.flush()
