"""How a reply is shown: its colours, its figures, its code and its thinking."""

import json
import random
import re
from itertools import groupby, pairwise

import pytest
from playwright.sync_api import expect
from support.page import (
    COMPLETIONS,
    HELD_STREAM,
    ask,
    button,
    configure,
    ending,
    event,
    figures,
    finish,
    mock,
    release,
    requests,
    send,
    texts,
    token,
)

MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b> &amp; </span><script>alert(1)</script>'
# A text, and what it becomes: strings of prose, and blocks as their label and their code.
FENCED = {
    "a\n```py\nif x:\n\ty\n\n```\nb": ["a\n", ["py", "if x:\n\ty\n\n"], "b"],
    "```\nx\n```": [["", "x\n"]],
    "```c\ncut off": [["c", "cut off"]],
    "~~~ js \r\nx\r\n```\r\n~~~~ \r\nb": [["js", "x\r\n```\r\n"], "b"],
    "````md\n```py\nx\n```\n````\n": [["md", "```py\nx\n```\n"]],
    "```\n``` no\n    ```\n```\n```\ny": [["", "``` no\n    ```\n"], ["", "y"]],
    "1. a\n    ```sh\n    x\n      y\n z\n    ```\n": ["1. a\n", ["sh", "x\n  y\nz\n"]],
    "- ```sh\n  x\n  ```\n- b": ["- ", ["sh", "x\n"], "- b"],
    "```x``` and `y`, **z**\n``\nsay ```\n# [a](b)": ["```x``` and `y`, **z**\n``\nsay ```\n# [a](b)"],
    f"```{'x' * 300}\nb": [f"```{'x' * 300}\nb"],
}
PARTS = """texts => texts.map(text => [...text.children].map(part =>
    part.matches(".code")
        ? ["span", "code"].map(tag => part.querySelector(tag).textContent)
        : part.textContent
))"""


def test_colours_and_figures_are_those_that_the_server_sent(page):
    chunks = []

    def listen(route):
        response = route.fetch()
        chunks.extend(map(json.loads, re.findall(r"^data: (\{.*)", response.text(), re.MULTILINE)))
        route.fulfill(response=response)

    page.route(COMPLETIONS, listen)
    configure(page, max_tokens=300)
    ask(page, "Hello")

    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["delta"].get("content")]
    sent = [
        ["guessed" if guessed else "supplied", "".join(choice["delta"]["content"] for choice in run)]
        for guessed, run in groupby(choices, lambda choice: choice["guessed"])
    ]
    assert {kind for kind, _ in sent} == {"guessed", "supplied"}
    spans = page.locator("#turns .text span")
    assert spans.evaluate_all("spans => spans.map(span => [span.className, span.textContent])") == sent
    stats = chunks[-1]["stats"]
    rates = [299 / stats["decode_seconds"], 299 / stats["target_passes"], 300]
    assert [float(figure) for figure in figures(page, "#turns")[:3]] == pytest.approx(rates, abs=0.051)
    assert texts(page, "#turns .note") == ["Cut at “Most tokens”, which you can raise in the settings."]

    look = "span => ['backgroundColor', 'textDecorationLine'].map(name => getComputedStyle(span)[name])"
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        supplied, guessed, legend = (
            page.locator(each).first.evaluate(look)
            for each in (".text .supplied", ".text .guessed", "#legend .guessed")
        )
        assert [one == other for one, other in zip(supplied, guessed, strict=True)] == [False, False]
        assert legend == guessed


def test_a_reply_shows_as_it_comes_however_its_bytes_are_cut(page):
    page.evaluate(HELD_STREAM)
    send(page, "Hello")
    stream = ": waiting\n\n" + token("Hm", part="reasoning_content") + token("", True) + token("é", True)
    stream += token("😀") + token("a", True) + token("b")
    page.evaluate("bytes => bytes.forEach(byte => held.enqueue(Uint8Array.of(byte)))", list(stream.encode()))
    expect(page.locator("#turns .text")).to_have_text("é😀ab")
    assert texts(page, "#turns .reasoning") == ["Hm"]
    assert figures(page, "#turns")[1:3] == ["2.50", "6"]
    expect(button(page, "Stop")).to_be_enabled()


def test_markup_stays_text(page):
    reply = token(MARKUP, part="reasoning_content") + token(f"{MARKUP}\n```{MARKUP}\n{MARKUP}", True)
    mock(page, reply + event({"error": {"message": MARKUP}}))
    ask(page, MARKUP)
    places = ".question, #turns .reasoning, .text > .guessed, figcaption span, code, #error"
    assert [text.strip() for text in texts(page, places)] == [MARKUP] * 6
    button(page, "New chat").click()
    assert texts(page, "#earlier button") == [MARKUP]
    button(page, MARKUP).click()
    assert page.locator("main img, main script, .text b, .reasoning b, .question b").count() == 0


def test_fences_make_the_same_blocks_however_the_tokens_cut_them(page):
    rng, cases = random.Random(0), []
    for text in FENCED:
        for count in (0, len(text) // 4, len(text) - 1):
            cuts = [0, *sorted(rng.sample(range(1, len(text)), count)), len(text)]
            cases.append([[text[start:end], rng.random() < 0.5] for start, end in pairwise(cuts)])
    written = page.evaluate_handle(
        """async cases => {
            const { Writer } = await import("./playground/writer.js");
            return cases.map(pieces => {
                const root = document.createElement("div"), writer = new Writer(root);
                for (const piece of pieces) writer.write(...piece);
                writer.end();
                return root;
            });
        }""",
        cases,
    )
    shown = [
        [part for kind, run in groupby(parts, type) for part in (["".join(run)] if kind is str else run)]
        for parts in written.evaluate(PARTS)
    ]
    assert shown == [parts for parts in FENCED.values() for _ in range(3)]


def test_code_has_a_fixed_font_and_its_colours_and_is_copied_and_sent_back_as_written(page):
    pieces = ["So:\n``", "`py\nif a:", "\n    b\n", "```"]
    mock(page, "".join(token(text, "b" in text) for text in pieces) + ending(), token("Yes") + ending())
    ask(page, "Code?")
    assert texts(page, "code .supplied, code .guessed") == ["if a:", "\n    b\n"]
    font = "one => getComputedStyle(one).fontFamily.includes('monospace')"
    assert [page.locator(each).evaluate(font) for each in ("code .guessed", ".text > span")] == [True, False]
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "if a:\n    b"

    page.evaluate("delete Navigator.prototype.clipboard")
    page.locator(".code button").click()
    assert page.evaluate("String(getSelection())").rstrip() == "if a:\n    b"

    sent = requests(page)
    ask(page, "Sure?")
    assert sent[0]["messages"][1]["content"] == "".join(pieces)


def test_thinking_is_shown_apart_and_is_not_sent_back(unlocked):
    page, sent = unlocked, requests(unlocked)
    ask(page, "Sky?")
    assert texts(page, "#turns .reasoning, code") == ["The user asks about the sky.", "echo <b>\n"]
    page.locator("#turns").get_by_text("Thinking").click()
    expect(page.locator("#turns .reasoning")).to_be_hidden()

    configure(page, max_tokens=2, thinking=False)
    ask(page, "Why?")
    assert sent[1]["messages"][1] == {"role": "assistant", "content": "Like this:\n```sh\necho <b>\n```"}
    assert [body.get("thinking") for body in sent] == [None, False]
    assert texts(page, "#turns .note")[1].startswith("The model did not get past its thinking. Cut at “Most")


def test_an_empty_reply_says_so(page):
    mock(page, token("") + ending())
    ask(page, "Hello")
    assert texts(page, "#turns .note") == ["The reply is empty."]


def test_a_wait_is_counted_and_a_silent_server_is_named(timed):
    page, note, silence = timed, timed.locator("#turns .note"), timed.locator("#silence")
    page.evaluate(HELD_STREAM)
    send(page, "A long paste")
    expect(note).to_have_text("Reading the prompt… 0 s")
    for _ in range(3):
        page.clock.fast_forward(5000)
        release(page, ": keep-alive\n\n")
    expect(note).to_have_text("Reading the prompt… 15 s")
    expect(silence).to_be_hidden()

    release(page, token("One"))
    expect(note).to_be_hidden()
    page.clock.fast_forward(13_000)
    expect(note).to_have_text("Waiting for the next token… 13 s")
    expect(silence).to_contain_text("The server has sent nothing for over 12 seconds")
    release(page, token(" two") + ending(2, seconds=13))
    finish(page)
    expect(page.locator("#turns .figures")).to_contain_text(
        "28.0 seconds, 15.0 of them before the first token"
    )
    page.clock.fast_forward(60_000)
    expect(silence).to_be_hidden()
