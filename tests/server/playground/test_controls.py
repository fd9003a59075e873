"""Sending, stopping, the settings, the key and the errors."""

import signal

import pytest
from playwright.sync_api import expect
from support.page import (
    COMPLETIONS,
    ask,
    button,
    configure,
    ending,
    finish,
    mock,
    prompt,
    race,
    requests,
    send,
    switch,
    texts,
    token,
    visit,
)


def test_a_chat_sends_its_history_and_settings_until_a_new_one_starts(page):
    sent = requests(page)
    configure(page, max_tokens=5, temperature=0, seed=0, system="Be\nbrief.")
    ask(page, "One")
    (answer,) = texts(page, "#turns .text")
    ask(page, "Two")
    button(page, "New chat").click()
    configure(page, speculate=False)
    ask(page, "Three")

    said = [[message["content"] for message in body["messages"]] for body in sent]
    assert said == [["Be\nbrief.", "One"], ["Be\nbrief.", "One", answer, "Two"], ["Be\nbrief.", "Three"]]
    assert [message["role"] for message in sent[1]["messages"]] == ["system", "user", "assistant", "user"]
    assert [sent[0][name] for name in ("max_tokens", "temperature", "seed")] == [5, 0, 0]
    assert [body.get("speculate") for body in sent] == [None, None, False]
    assert texts(page, ".question") == ["Three"]


def test_tab_and_enter_send_and_a_cleared_chat_comes_back(page):
    configure(page, max_tokens=3)
    for text in ("One", "Two"):
        prompt(page).fill(text)
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        finish(page)
        assert texts(page, ".question") == [text]
        button(page, "New chat").dblclick()
    assert texts(page, "#earlier button") == ["Two", "One"]
    button(page, "One").click()
    ask(page, "More")
    assert texts(page, ".question") == ["One", "More"]

    button(page, "New chat").click()
    for answer, left in (("dismiss", ["One", "Two"]), ("accept", [])):
        page.once("dialog", lambda dialog, answer=answer: getattr(dialog, answer)())
        button(page, "Delete them").click()
        assert texts(page, "#earlier button") == left


def test_a_double_click_sends_or_stops_once_and_the_chat_goes_on(page):
    sent = requests(page)
    configure(page, max_tokens="")
    prompt(page).fill("Hello")
    button(page, "Send").dblclick()
    expect(page.locator("#turns .text")).not_to_be_empty()
    send(page, "Go on")
    with page.expect_event("requestfailed"):
        button(page, "Stop").dblclick(delay=50)
    finish(page)
    assert texts(page, ".question, #turns .note, #error") == ["Hello", "Stopped.", ""]

    (cut,) = texts(page, "#turns .text")
    mock(page, token("Yes") + ending())
    button(page, "Send").click()
    finish(page)
    assert [message["content"] for message in sent[1]["messages"]] == ["Hello", cut, "Go on"]


def test_an_example_keeps_what_was_typed_and_replaces_only_another_example(page):
    for typed, kept in (("", ""), ("Mine", "Mine\n\n")):
        prompt(page).fill(typed)
        button(page, "Write code").click()
        button(page, "Ask a question").dblclick()
        expect(prompt(page)).to_have_value(f"{kept}Why is the sky blue?")


def test_each_setting_says_what_is_the_matter(page):
    sent, hints = requests(page), page.locator("#hints")
    page.locator("#options summary").click()
    for label, values in {
        "Temperature": ["warm", "-1", "101", "0.7.1"],
        "Seed": ["1.5", "9007199254740993"],
        "Most tokens": ["0", "1,000", "1.000", "1e3"],
    }.items():
        field = page.get_by_label(label)
        for value in values:
            field.fill(value)
            expect(hints).to_contain_text(f"{label} must be")
        send(page, "Hello")
        expect(field).to_be_focused()
        field.fill("3")
    assert not sent

    for greedy in ("", "0"):
        page.get_by_label("Temperature").fill(greedy)
        expect(hints).to_contain_text("The seed changes nothing while the temperature is 0.")
    page.get_by_label("Temperature").fill("0,7")
    page.get_by_label("Seed").fill(" \N{FULLWIDTH DIGIT ONE}2 ")
    expect(hints).to_have_text("The temperature is read as 0.7.")
    ask(page, "Hello")
    assert [(body["temperature"], body["seed"]) for body in sent] == [(0.7, 12)]


def test_a_failure_is_named_and_keeps_the_prompt_and_stays_in_its_mode(page):
    for answer, message in (
        (lambda route: route.abort(), "cannot be reached"),
        (lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"), "status 502"),
        (lambda route: route.fulfill(status=503, json={"error": {"message": "It is full."}}), "It is full."),
    ):
        page.route(COMPLETIONS, answer)
        ask(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(prompt(page)).to_have_value("Hello")
        expect(page.locator("#turns")).to_be_empty()

    mock(page, token("Half"))
    ask(page, "Hello")
    closed = "The connection closed before the reply ended."
    assert texts(page, "#turns .text, #turns .note, #error") == ["Half", "Broken off.", closed]
    switch(page, "Race")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_server_that_hangs_is_named_and_stop_gives_the_message_back(timed, server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        send(timed, "Hello")
        expect(timed.locator("#turns .note")).to_have_text("Waiting for the server…")
        timed.clock.fast_forward(13_000)
        expect(timed.locator("#silence")).to_contain_text("It may be stuck.")
        button(timed, "Stop").click()
        expect(prompt(timed)).to_have_value("Hello")
        assert texts(timed, "#silence, #error, #turns") == [""] * 3
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_a_full_context_is_named_and_points_to_a_new_chat(unlocked):
    page, alert = unlocked, unlocked.get_by_role("alert")
    ask(page, "x" * 200)
    expect(alert).to_have_text("This message is too long for the model's context of 120 tokens. Shorten it.")
    ask(page, "x" * 99)
    expect(page.locator("#turns .note")).to_contain_text(
        "context is full, so the reply ends here. Press New chat"
    )
    ask(page, "y" * 200)
    expect(alert).to_contain_text("Shorten the message, or press New chat.")
    ask(page, "Go on")
    expect(alert).to_contain_text("This chat has filled the model's context of 120 tokens. Press New chat")

    button(page, "New chat").click()
    page.keyboard.press("Enter")
    finish(page)
    assert texts(page, ".question, #turns .note, #error") == ["Go on", "", ""]


def test_the_key_is_asked_for_and_never_stored(blank, thinker):
    page, key, alert = blank, blank.get_by_label("API key"), blank.get_by_role("alert")
    page.goto(thinker.url)
    expect(key).to_be_focused()
    expect(alert).to_be_hidden()
    ask(page, "Hello")
    expect(alert).to_have_text("Enter the server's API key first.")
    for typed, message in (("sesame", "The server refused that key."), (" sésame ", "")):
        key.fill(typed)
        key.press("Enter")
        expect(page.locator("#error")).to_have_text(message)
    expect(prompt(page)).to_be_focused()
    page.keyboard.press("Enter")
    finish(page)

    page.reload()
    expect(key).to_be_visible()
    assert texts(page, ".question") == ["Hello"]
    kept = page.evaluate("JSON.stringify([sessionStorage, history.state, location.href])")
    assert ("Hello" in kept, "same" in kept) == (True, False)
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    assert thinker.http.get("/playground/status").status_code == 401


def test_every_request_stays_under_the_pages_own_prefix_and_so_does_its_state(page, server):
    prompt(page).fill("For another server")
    prefix, urls = f"{server.url}/behind/a/proxy/", []
    page.on("request", lambda request: urls.append(request.url))
    page.route(
        f"{prefix}**", lambda route: route.continue_(url=route.request.url.replace(prefix, f"{server.url}/"))
    )
    page.goto(prefix)
    expect(prompt(page)).to_be_empty()
    configure(page, max_tokens=4)
    race(page, "Hello")
    expect(page.locator("#verdict")).to_contain_text("equal")
    assert f"{prefix}v1/chat/completions" in urls
    assert [url for url in urls if not url.startswith(prefix)] == []


@pytest.mark.parametrize("path", ["/playground/main.js", "/playground/style.css"])
def test_a_browser_must_ask_before_it_reuses_a_file(server, path):
    assert server.http.get(path).headers["cache-control"] == "no-cache"


def test_a_phone_shows_the_name_and_both_lanes_and_enter_starts_a_line(browser, watch, server):
    page = watch(browser.new_page(viewport={"width": 320, "height": 640}, is_mobile=True, has_touch=True))
    wide, name = "w" * 300, "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    mock(page, *[token(f"{wide}\n```\n{wide}\n```") + ending()] * 3, model=name)
    sent = requests(visit(page, server))
    prompt(page).fill(wide)
    page.keyboard.type("\nb")
    for mode, action in (("Chat", "Send"), ("Race", "Race")):
        switch(page, mode)
        button(page, action).tap()
        finish(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        prompt(page).fill("Hello")
    assert sent[0]["messages"][0]["content"] == f"{wide}\nb"
    assert page.locator("#model").evaluate(
        "one => [one.textContent, one.scrollWidth <= one.clientWidth]"
    ) == [name, True]
    for place in ("#model", "#plain .follows", "#speculative .follows"):
        expect(page.locator(place)).to_be_in_viewport(ratio=0.9)
