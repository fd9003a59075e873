"""A reply as HTML for a notebook, with its accepted draft tokens coloured."""

import re
from itertools import groupby
from operator import itemgetter

# As character references, these mean nothing to HTML, nor to Markdown when a notebook is exported.
_MARKUP = re.compile(r"[^ 0-9A-Za-z\x80-\U0010ffff]")
_ACCEPTED = "background-color: rgba(46, 160, 67, 0.3)"  # translucent, for light and dark themes


def block(text: str, accepted: bytes | bytearray = b"", *, dim: bool = False) -> str:
    """`accepted` has a flag for each character. MathJax skips <pre>, where JupyterLab's ignores any class."""
    flagged = zip(text, accepted.ljust(len(text), b"\0"), strict=False)
    spans = "".join(
        _span("".join(character for character, _ in run), flag)
        for flag, run in groupby(flagged, itemgetter(1))
    )
    return f'<pre style="white-space: pre-wrap{"; opacity: 0.65" * dim}">{spans}</pre>' if text else ""


def _span(text: str, accepted: int) -> str:
    """Other text gets one too, since a line break right after <pre> would be dropped."""
    inert = _MARKUP.sub(lambda found: f"&#{ord(found[0])};", text)
    return f'<span style="{_ACCEPTED}">{inert}</span>' if accepted else f"<span>{inert}</span>"
