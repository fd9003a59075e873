"""The page in real Chromium, against a real server. Replies that no tiny model gives are mocked."""

import json
import re
import shutil
from itertools import groupby

import pytest
from playwright.sync_api import expect, sync_playwright
from support import tiny
from support.server import serving

CHROMIUM = shutil.which("chromium")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]
COMPLETIONS = "**/v1/chat/completions"
MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b> &amp; </span><script>alert(1)</script>'
# Lets a test write a reply's bytes one read at a time.
HELD_STREAM = """() => {
    const body = new ReadableStream({ start: (controller) => { window.held = controller; } });
    window.fetch = async () => new Response(body);
}"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With no end token and this context, a reply without a limit outlasts any test."""
    return tiny.save(tmp_path_factory.mktemp("endless"), max_position_embeddings=200_000)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def blank(browser):
    """A tab that fails its test if a script throws, or breaks the server's content security policy."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults


@pytest.fixture
def page(blank, server):
    blank.goto(server.url)
    expect(blank.locator("#model")).not_to_be_empty()
    return blank


def configure(page, **settings):
    page.locator("summary").click()
    for name, value in settings.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.locator("summary").click()


def send(page, prompt):
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.keyboard.press("Enter")


def finish(page):
    expect(page.locator("#send")).to_be_visible()


def ask(page, prompt):
    send(page, prompt)
    finish(page)


def race(page, prompt):
    page.locator("#modes").get_by_text("Race").click()
    ask(page, prompt)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def figures(page, within):
    """Tokens a second, tokens a pass, tokens and seconds."""
    return texts(page, f"{within} .figures b")


def requests(page):
    bodies = []
    page.on("request", lambda request: request.method == "POST" and bodies.append(request.post_data_json))
    return bodies


def event(data):
    return f"data: {json.dumps(data, ensure_ascii=False)}\n\n"


def token(content, guessed=False, part="content"):
    return event({"choices": [{"delta": {part: content}, "guessed": guessed}]})


def ending(tokens, passes=1, seconds=1.0):
    stats = {"new_tokens": tokens, "target_passes": passes, "decode_seconds": seconds}
    last = event({"choices": [{"delta": {}, "finish_reason": "stop"}]})
    return last + event({"choices": [], "stats": stats}) + "data: [DONE]\n\n"


def mock(page, *streams):
    waiting = list(streams)
    page.route(
        COMPLETIONS, lambda route: route.fulfill(body=waiting.pop(0), content_type="text/event-stream")
    )


def test_colours_and_figures_are_those_that_the_server_sent(page):
    chunks = []

    def listen(route):
        response = route.fetch()
        chunks.extend(
            json.loads(data) for data in re.findall(r"^data: (\{.*)", response.text(), re.MULTILINE)
        )
        route.fulfill(response=response)

    page.route(COMPLETIONS, listen)
    configure(page, max_tokens=300)
    ask(page, "Hello")

    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["delta"].get("content")]
    sent = [
        ["guessed" if guessed else "supplied", "".join(choice["delta"]["content"] for choice in run)]
        for guessed, run in groupby(choices, lambda choice: choice.get("guessed", False))
    ]
    assert {kind for kind, _ in sent} == {"guessed", "supplied"}
    spans = page.locator("#turns .text span")
    assert spans.evaluate_all("spans => spans.map(span => [span.className, span.textContent])") == sent
    stats = chunks[-1]["stats"]
    rates = [299 / stats["decode_seconds"], 299 / stats["target_passes"], 300, stats["decode_seconds"]]
    assert [float(figure) for figure in figures(page, "#turns")] == pytest.approx(rates, abs=0.051)
    assert texts(page, "#turns .note") == ["Cut at the limit of tokens."]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_draft_token_differs_by_colour_and_by_a_line(page, scheme):
    page.emulate_media(color_scheme=scheme)
    mock(page, token("one") + token(" two", guessed=True) + ending(2))
    ask(page, "Count")
    look = "span => ['backgroundColor', 'textDecorationLine'].map(name => getComputedStyle(span)[name])"
    supplied, guessed = (span.evaluate(look) for span in page.locator("#turns .text span").all())
    assert supplied[0] != guessed[0]
    assert supplied[1] != guessed[1]
    assert page.locator("#legend .guessed").evaluate(look) == guessed


def test_a_reply_shows_as_it_comes_however_its_bytes_are_cut(page):
    page.evaluate(HELD_STREAM)
    send(page, "Hello")
    stream = ": waiting\n\n" + token("Hm", part="reasoning_content") + token("", True) + token("é", True)
    stream += token("😀") + token("a", True) + token("b")
    page.evaluate("bytes => bytes.forEach(byte => held.enqueue(Uint8Array.of(byte)))", list(stream.encode()))
    expect(page.locator("#turns .text")).to_have_text("é😀ab")
    assert texts(page, "#turns .reasoning") == ["Hm"]
    assert figures(page, "#turns")[1:3] == ["2.50", "6"]
    expect(page.get_by_role("button", name="Stop")).to_be_visible()


def test_markup_stays_text(page):
    mock(
        page,
        token(MARKUP, part="reasoning_content") + token(MARKUP, True) + event({"error": {"message": MARKUP}}),
    )
    ask(page, MARKUP)
    assert texts(page, ".question, #turns .reasoning, #turns .text, #error") == [MARKUP] * 4
    assert page.locator("main img, main script, .text b, .question b").count() == 0


def test_a_chat_sends_its_history_and_settings_until_a_new_one_starts(page):
    sent = requests(page)
    configure(page, max_tokens=5, temperature=0, seed=0, system="Be brief.")
    ask(page, "One")
    (answer,) = texts(page, "#turns .text")
    ask(page, "Two")
    page.get_by_role("button", name="New chat").click()
    page.locator("summary").click()
    page.get_by_label("Speculate").uncheck()
    ask(page, "Three")

    said = [[message["content"] for message in body["messages"]] for body in sent]
    assert said == [["Be brief.", "One"], ["Be brief.", "One", answer, "Two"], ["Be brief.", "Three"]]
    assert [message["role"] for message in sent[1]["messages"]] == ["system", "user", "assistant", "user"]
    assert [sent[0][name] for name in ("max_tokens", "temperature", "seed")] == [5, 0, 0]
    assert [body["speculate"] for body in sent] == [True, True, False]
    assert texts(page, ".question") == ["Three"]


def test_a_bad_setting_is_shown_and_nothing_is_sent(page):
    sent = requests(page)
    configure(page, max_tokens=0)
    send(page, "Hello")
    expect(page.get_by_label("Most tokens")).to_be_focused()
    assert not sent


def test_a_sampled_race_has_one_seed_and_equal_texts(page):
    sent = requests(page)
    configure(page, max_tokens=60, temperature=1)
    race(page, "Hello")
    plain, speculative = sent
    assert plain["speculate"] is False
    assert speculative == plain | {"speculate": True}
    expect(page.locator("#verdict")).to_contain_text(
        re.compile(f"Both texts are equal.*seed {plain['seed']}")
    )
    assert texts(page, "#plain .text") == texts(page, "#speculative .text") != [""]
    assert figures(page, "#plain")[1:3] == ["1.00", "60"]


@pytest.mark.parametrize(
    ("second", "verdict"),
    [
        (token("😀") + token("ab", True), "Both texts are equal."),
        (token("😀a") + token("c"), "The texts differ from character 3."),
        (token("😀a") + token("b "), "The texts differ from character 4."),
        (
            token("Hm", part="reasoning_content") + token("😀ab"),
            "The texts differ from character 1 of the thinking.",
        ),
    ],
    ids=["other tokens", "another letter", "a longer text", "other thinking"],
)
def test_the_verdict_compares_the_texts(page, second, verdict):
    mock(page, token("😀a") + token("b") + ending(2, seconds=3), second + ending(2, seconds=2))
    configure(page, seed=7)
    race(page, "Hello")
    assert texts(page, "#verdict") == [f"{verdict} Speculation decoded 1.50 times as fast, with seed 7."]


def test_the_replay_starts_both_clocks_at_the_first_token(page):
    page.clock.install(time=0)
    page.clock.pause_at(1000)
    page.locator("#modes").get_by_text("Race").click()
    page.evaluate(HELD_STREAM)
    send(page, "Hello")
    for lane, waits in {"plain": [9000, 1000, 1000], "speculative": [100, 700, 0]}.items():
        for letter, wait in zip("abc", waits, strict=True):
            page.clock.fast_forward(wait)
            page.evaluate("text => held.enqueue(new TextEncoder().encode(text))", token(letter))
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
    page.get_by_role("button", name="Replay").click()
    assert texts(page, "#lanes .text") == ["a", "a"]


def test_stop_cancels_the_request_and_the_chat_goes_on(page):
    configure(page, max_tokens="")
    send(page, "Hello")
    expect(page.locator("#turns .text")).not_to_be_empty()
    with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Stop").click()
    finish(page)
    assert texts(page, "#turns .note, #error") == ["Stopped.", ""]

    (cut,) = texts(page, "#turns .text")
    sent = requests(page)
    mock(page, token("Yes") + ending(1))
    ask(page, "Go on")
    assert [message["content"] for message in sent[0]["messages"]] == ["Hello", cut, "Go on"]


def test_a_stopped_race_has_no_verdict(page):
    sent = requests(page)
    configure(page, max_tokens="")
    page.locator("#modes").get_by_text("Race").click()
    send(page, "Hello")
    expect(page.locator("#plain .text")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.locator("#verdict")).to_have_text("The race did not finish.")
    expect(page.get_by_role("button", name="Replay")).to_be_disabled()
    assert len(sent) == 1


def test_a_refusal_is_shown_and_the_prompt_is_kept(page):
    configure(page, temperature=500)
    ask(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("temperature")
    expect(page.locator("#prompt")).to_have_value("Hello")
    expect(page.locator("#turns")).to_be_empty()

    configure(page, temperature=1, max_tokens=3)
    ask(page, "Hello")
    assert texts(page, ".question, #error") == ["Hello", ""]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda route: route.abort(), "cannot be reached"),
        (lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"), "status 502"),
        (lambda route: route.fulfill(body=token("Half")), "closed before the reply ended"),
    ],
    ids=["no server", "a proxy's page", "a cut stream"],
)
def test_a_broken_connection_is_named(page, answer, message):
    page.route(COMPLETIONS, answer)
    ask(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text(message)


def test_the_key_is_asked_for_and_kept_only_in_memory(blank, folder):
    page, key = blank, blank.get_by_label("API key")
    with serving(folder, "--api-key", "sesame") as server:
        page.goto(server.url)
        expect(key).to_be_focused()
        key.fill("wrong")
        key.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
        key.fill("sesame")
        key.press("Enter")
        expect(key).to_be_hidden()
        configure(page, max_tokens=4)
        ask(page, "Hello")
        assert figures(page, "#turns")[2] == "4"

        assert page.context.storage_state() == {"cookies": [], "origins": []}
        page.reload()
        expect(key).to_be_visible()


def test_every_request_stays_under_the_pages_own_prefix(blank, server):
    page, prefix, urls = blank, f"{server.url}/behind/a/proxy/", []
    page.on("request", lambda request: urls.append(request.url))
    page.route(
        f"{prefix}**", lambda route: route.continue_(url=route.request.url.replace(prefix, f"{server.url}/"))
    )
    page.goto(prefix)
    configure(page, max_tokens=4)
    race(page, "Hello")
    expect(page.locator("#verdict")).to_contain_text("equal")
    assert f"{prefix}v1/chat/completions" in urls
    assert [url for url in urls if not url.startswith(prefix)] == []


def test_the_keyboard_alone_runs_a_race(page):
    mock(page, *[token("Yes") + ending(1)] * 2)
    sent = requests(page)
    for key in ["a", "Shift+Enter", "b", *["Shift+Tab"] * 5, "ArrowRight", "Tab", "Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#verdict")).to_have_text("Both texts are equal. The reply is too short to time.")
    assert sent[0]["messages"] == [{"role": "user", "content": "a\nb"}]


@pytest.mark.parametrize("start", [ask, race])
def test_nothing_is_wider_than_a_phone(page, start):
    page.set_viewport_size({"width": 320, "height": 640})
    page.locator("summary").click()
    mock(page, *[token("w" * 300) + ending(1)] * 2)
    start(page, "w" * 300)
    edges = page.locator("body *").evaluate_all("all => all.map(one => one.getBoundingClientRect().right)")
    assert max(edges) <= 320
