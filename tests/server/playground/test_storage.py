"""What survives a reload and Back, and what the page does when its storage fails."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.page import (
    HELD_STREAM,
    ask,
    button,
    configure,
    ending,
    figures,
    mock,
    prompt,
    race,
    release,
    requests,
    send,
    switch,
    texts,
    token,
    visit,
)

KEY = "forerun /"
SAMPLE = json.loads(Path(__file__).with_name("state_version_1.json").read_text())
SHOWN = """() => [
    ...[...document.querySelectorAll("#turns, #earlier, #race")].map(one => one.innerHTML),
    ...[...document.querySelectorAll("input, textarea")].map(one => [one.value, one.checked]),
]"""
FILL = """() => {
    for (let size = 2 ** 23, count = 0; size; ) {
        try { sessionStorage.setItem(count++, "x".repeat(size)); } catch { size >>= 1; }
    }
}"""
BLOCK = "Object.defineProperty(window, 'sessionStorage', { get() { throw new DOMException(); } })"


def open_with(page, server, text):
    page.goto(f"{server.url}/health")
    page.evaluate("([key, text]) => sessionStorage.setItem(key, text)", [KEY, text])
    visit(page, server)


def test_a_reload_and_back_lose_nothing(page, server):
    configure(page, max_tokens=20, temperature="0,5", seed=1, system="Be\nbrief.", thinking=False)
    ask(page, "Earlier")
    button(page, "New chat").click()
    ask(page, "One")
    race(page, "Raced")
    prompt(page).fill("A draft\n😀")
    before = page.evaluate(SHOWN)
    page.reload()
    assert page.evaluate(SHOWN) == before
    page.goto(f"{server.url}/health")
    page.go_back()
    assert page.evaluate(SHOWN) == before

    sent = requests(page)
    switch(page, "Chat")
    (answer,) = texts(page, "#turns .text")
    ask(page, "Two")
    assert [message["content"] for message in sent[0]["messages"]] == ["Be\nbrief.", "One", answer, "Two"]


def test_a_reload_during_a_reply_keeps_what_has_come_or_gives_the_message_back(page):
    for question, stream, note in (("One", token("Half"), ""), ("Two", "", "Reading the prompt")):
        page.evaluate(HELD_STREAM)
        send(page, question)
        release(page, stream)
        expect(page.locator("#turns .reply").last).to_contain_text(note or "Half")
        page.reload()
        assert texts(page, ".question, #turns .text, #turns .note") == ["One", "Half", "Broken off."]
    expect(prompt(page)).to_have_value("Two")


def test_each_tab_keeps_its_own_chat(page, desktop, watch, server):
    other = visit(watch(desktop.new_page()), server)
    for tab, text in ((page, "Mine"), (other, "Theirs")):
        configure(tab, max_tokens=2)
        ask(tab, text)
    for tab in (page, other):
        tab.reload()
    assert [texts(tab, ".question") for tab in (page, other)] == [["Mine"], ["Theirs"]]


def test_a_page_that_back_revives_loads_itself_again_and_stores_nothing(timed):
    """The event is made up, since this browser freezes no page."""
    prompt(timed).fill("Outdated")
    with timed.expect_event("load"):
        timed.evaluate("dispatchEvent(new PageTransitionEvent('pageshow', { persisted: true }))")
    expect(prompt(timed)).to_be_empty()


def test_the_sample_of_version_1_opens_whole_and_is_stored_as_it_was(blank, server):
    open_with(blank, server, json.dumps(SAMPLE))
    shown = ".question, #turns .reasoning, #turns code, #turns .guessed, #earlier button, #raced q"
    assert texts(blank, shown) == ["Loop", "List the files", "Easy.", "ls\n", "ls", "Count"]
    assert figures(blank, "#turns") == ["6.0", "1.50", "4", "2.0"]
    assert texts(blank, "#chosen, #verdict strong") == [
        ": temperature 0.7, seed 5, a system prompt",
        "Both texts are equal.",
    ]
    expect(blank.locator("#unread")).to_be_hidden()
    prompt(blank).press("End")
    blank.keyboard.type("?")
    blank.reload()
    stored = blank.evaluate("key => sessionStorage.getItem(key)", KEY)
    assert json.loads(stored) == SAMPLE | {"draft": "And hidden ones?"}


def test_what_cannot_be_read_is_kept_and_the_rest_is_used(blank, server):
    page, [turn] = blank, SAMPLE["chat"]
    broken = turn | {"reply": turn["reply"] | {"pieces": [[0, 7]]}}
    for text, questions in {
        json.dumps(SAMPLE)[:-9]: [],
        "null": [],
        json.dumps(SAMPLE | {"version": 2}): [],
        json.dumps(SAMPLE | {"settings": [], "race": {}, "earlier": [[], 1]}): [turn["question"]],
        json.dumps(SAMPLE | {"chat": [broken, None, turn]}): [turn["question"]],
    }.items():
        open_with(page, server, text)
        assert texts(page, ".question") == questions
        expect(page.locator("#unread")).to_be_visible()

    mock(page, token("Yes") + ending())
    ask(page, "Still there?")
    page.reload()
    assert texts(page, ".question") == [*questions, "Still there?"]
    with page.expect_download() as download:
        button(page, "Download the copy").click()
    assert download.value.path().read_text() == text
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Discard it").click()
    page.reload()
    expect(page.locator("#unread")).to_be_hidden()


@pytest.mark.parametrize("storage", ["full", "blocked"])
def test_a_chat_survives_a_reload_without_storage(blank, server, storage):
    page = blank
    if storage == "blocked":
        page.add_init_script(BLOCK)
    visit(page, server)
    if storage == "full":
        page.evaluate(FILL)
    mock(page, token("Yes") + ending())
    ask(page, "Hello")
    expect(page.locator("#unsaved")).to_contain_text("storage is full or blocked")
    prompt(page).fill("A draft")
    page.reload()
    assert texts(page, ".question, #turns .text") == ["Hello", "Yes"]
    expect(prompt(page)).to_have_value("A draft")

    if storage == "full":
        page.evaluate("sessionStorage.clear()")
        prompt(page).fill("A later draft")
        page.reload()
        expect(prompt(page)).to_have_value("A later draft")
    else:
        page.evaluate("void (history.replaceState = () => { throw new Error(); })")
        prompt(page).press("x")
        expect(page.locator("#unsaved")).to_contain_text("a reload would lose")
        with page.expect_event("dialog") as asked:
            page.evaluate("setTimeout(() => location.reload())")
        assert asked.value.type == "beforeunload"
        asked.value.dismiss()
