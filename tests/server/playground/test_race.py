"""The race, and what its verdict may claim."""

import re

import pytest
from playwright.sync_api import expect
from support.page import (
    COMPLETIONS,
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
from support.server import HELLO, eventually, serving

EQUAL, SHARED = "Both texts are equal.", "Other requests shared the server"


def test_a_sampled_race_has_one_seed_and_equal_texts(page):
    sent = requests(page)
    configure(page, max_tokens=60, temperature=1, speculate=False)
    race(page, "Hello")
    plain, speculative = sent
    assert (plain.pop("speculate"), plain) == (False, speculative)
    expect(page.locator("#verdict")).to_contain_text(re.compile(f"{EQUAL}.*The seed was {plain['seed']}"))
    assert texts(page, "#plain .text") == texts(page, "#speculative .text") != [""]
    assert figures(page, "#plain")[1:3] == ["1.00", "60"]


def test_the_verdict_compares_the_texts(page):
    switch(page, "Race")
    for second, headline in {
        token("😀") + token("ab", True): EQUAL,
        token("😀a") + token("c"): "The texts differ from character 3.",
        token("😀a") + token("b "): "The texts differ from character 4.",
        token("Hm", part="reasoning_content"): "The texts differ from character 1 of the thinking.",
    }.items():
        mock(page, token("😀a") + token("b") + ending(2), second + ending(2))
        ask(page, "Hello")
        assert texts(page, "#verdict strong") == [headline]


def test_only_a_speed_up_that_guesses_earned_is_claimed(page):
    switch(page, "Race")
    slowed = "Something else slowed the plain run, so the speeds cannot be compared. Race again."
    for tokens, passes, drafted, seconds, detail in [
        (41, 20, 30, 4, "Speculation decoded 1.50 times as fast, in 20 passes in place of 40."),
        (41, 39, 30, 8, "Speculation decoded 0.75 times as fast, in 39 passes in place of 40."),
        (41, 20, 30, 2, f"Speculation took 20 passes in place of 40. {slowed}"),
        (41, 40, 0, 1, "Nothing was guessed, so there is nothing to compare."),
        (41, 40, 30, 1, "No guess was right, so there is nothing to compare."),
        (15, 7, 30, 4, "The reply has under 16 tokens, so there is nothing to compare."),
    ]:
        runs = ending(tokens, tokens - 1, 6), ending(tokens, passes, seconds, drafted)
        mock(page, *(token("Yes") + run for run in runs))
        ask(page, "Hello")
        assert texts(page, "#verdict") == [f"{EQUAL} {detail}"]


def test_no_speed_is_claimed_while_another_client_uses_the_server(page, server):
    verdict = page.locator("#verdict")
    configure(page, max_tokens=20)
    with server.post_only({}):
        eventually(server.load)
        race(page, "Hello")
        expect(verdict).to_contain_text(SHARED)
    eventually(lambda: not server.load())
    ask(page, "Hello")
    expect(verdict).not_to_contain_text(SHARED)

    def come_and_go(route):
        server.client.chat.completions.create(model="", messages=HELLO, max_tokens=1)
        route.continue_()

    page.route(COMPLETIONS, come_and_go)
    ask(page, "Hello")
    expect(verdict).to_contain_text(SHARED)


def test_a_server_that_does_not_speculate_has_nothing_to_compare(unlocked):
    page, sent = unlocked, requests(unlocked)
    race(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("does not speculate, so a race has nothing to compare")
    assert not sent


def test_each_result_names_its_own_prompt_and_state(page):
    def result():
        return texts(page, "#verdict strong, #raced, #lanes .text, #lanes .note")

    mock(page, *[token("Yes") + ending()] * 2)
    race(page, "First")
    assert (first := result()) == [EQUAL, "Prompt: First", "Yes", "", "Yes", ""]
    prompt(page).fill("Second")
    button(page, "Replay").click()
    assert result() == first
    page.route(COMPLETIONS, lambda route: route.abort())
    ask(page, "Second")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    assert result() == first

    page.unroute_all()
    sent = requests(page)
    configure(page, max_tokens="")
    send(page, "Third")
    expect(page.locator("#plain .text")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.locator("#verdict")).to_have_text("The race did not finish.")
    assert texts(page, "#raced, #lanes .note") == ["Prompt: Third", "Stopped.", ""]
    expect(button(page, "Replay")).to_be_disabled()
    assert len(sent) == 1


def test_the_replay_starts_both_clocks_at_the_first_token(timed):
    page = timed
    switch(page, "Race")
    page.evaluate(HELD_STREAM)
    send(page, "Hello")
    for lane, waits in {"plain": [9000, 1000, 1000], "speculative": [100, 700, 0]}.items():
        expect(page.locator(f"#{lane} .note")).to_contain_text("Reading the prompt")
        for letter, wait in zip("abc", waits, strict=True):
            page.clock.fast_forward(wait)
            release(page, token(letter))
            expect(page.locator(f"#{lane} .text")).to_contain_text(letter)
        stream = page.evaluate_handle("held")
        page.evaluate(HELD_STREAM)
        stream.evaluate("(held, text) => held.enqueue(new TextEncoder().encode(text))", ending(3))
    expect(page.locator("#verdict")).to_contain_text("equal")

    for shown in (["a", "a"], ["a", "abc"], ["ab", "abc"]):
        page.clock.run_for(400)
        assert texts(page, "#lanes .text") == shown
    page.keyboard.press("Escape")
    page.clock.run_for(50)
    assert texts(page, "#lanes .text") == ["abc", "abc"]
    button(page, "Replay").click()
    assert texts(page, "#lanes .text") == ["a", "a"]


def test_the_keyboard_alone_runs_a_race(page):
    mock(page, *[token("Yes") + ending()] * 2)
    sent = requests(page)
    for key in ["a", "Shift+Enter", "b", *["Shift+Tab"] * 5, "ArrowRight", "Tab", "Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#verdict")).to_contain_text(EQUAL)
    assert sent[0]["messages"] == [{"role": "user", "content": "a\nb"}]


@pytest.mark.real
def test_a_real_draft_model_guesses_real_code(blank):
    def always_draft(route):
        """The planner decides by the clock, and might leave the draft model idle on a busy machine."""
        body = route.request.post_data_json
        route.continue_(post_data=body if "speculate" in body else body | {"draft_tokens": 3})

    target, draft = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
    with serving(target, "--draft", draft, "--threads", 1) as server:
        page = visit(blank, server)
        page.route(COMPLETIONS, always_draft)
        page.emulate_media(reduced_motion="reduce")
        configure(page, max_tokens=24)
        race(page, "Write a Python function that adds two numbers.")
    assert texts(page, "#model, #verdict strong") == [target, EQUAL]
    assert re.search(r"\b\d+ passes in place of 23", page.locator("#verdict").inner_text())
    assert [code[:4] for code in texts(page, "code")] == ["def "] * 2
    assert texts(page, "#plain .guessed") == [] != texts(page, "#speculative code .guessed")
