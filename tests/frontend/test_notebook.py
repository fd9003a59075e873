"""How a notebook shows a reply."""

import pickle
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from support import scripted, tiny

import forerun

HOSTILE = [
    "\n</pre><script>alert(1)</script>",
    "\n\n# *a* `b` [c](d) _e_",
    " $1 or $2, \\(x\\) &amp;\r\n\té🙂",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.open, self.tags, self.runs = [], set(), []
        self.feed(html)
        assert not self.open

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.open.append((tag, dict(attributes).get("style", "")))

    def handle_endtag(self, tag):
        assert self.open.pop()[0] == tag

    def handle_data(self, data):
        if self.open or data.strip():
            assert self.open[0][0] == "pre", "MathJax would typeset this"
            self.runs.append((data, "background" in self.open[-1][1]))


def guessed(folder, script, right, **settings):
    """A reply in which only the token at `right` is an accepted draft token."""
    token = tiny.END + 1 + right
    model = forerun.load(scripted.save(folder, script), draft=lambda ids: [token])
    return model.generate("hi", draft_tokens=1, **settings)


@pytest.mark.parametrize("export", [str, MarkdownIt().render], ids=["html", "markdown"])
def test_draft_tokens_are_coloured_without_a_trace_and_text_stays_text(tmp_path, export):
    page = Page(export(guessed(tmp_path, HOSTILE, 1)._repr_html_()))
    *text, (summary, _) = page.runs
    assert text == list(zip(HOSTILE, [False, True, False], strict=True))
    assert page.tags == {"pre", "span"}
    assert summary.startswith("4 tokens, of which 1 are accepted draft tokens")


def test_the_thinking_and_the_calls_are_shown_too(tmp_path):
    script = [*scripted.THOUGHT, *scripted.ANSWER, *scripted.CALL]
    reply = guessed(tmp_path, script, 2, tools=[scripted.WEATHER])
    *thinking, answer, call, _ = Page(reply._repr_html_()).runs
    assert thinking == [("The user asks", False), (" about the sky.", True)]
    assert answer == (reply.text, False)
    assert "Paris" in call[0]


def test_a_stored_reply_keeps_its_colours_and_an_edited_one_has_none(tmp_path):
    reply = guessed(tmp_path, HOSTILE, 1)
    assert pickle.loads(pickle.dumps(reply))._repr_html_() == reply._repr_html_()
    assert Page(replace(reply, text="Other.")._repr_html_()).runs[0] == ("Other.", False)
