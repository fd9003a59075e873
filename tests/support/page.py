"""Using the playground as a person does, and mocking the replies that no tiny model gives."""

import json
import shutil

import pytest
from playwright.sync_api import expect

COMPLETIONS, STATUS = "**/v1/chat/completions", "**/playground/status"
# Lets a test write the next reply's bytes one read at a time, through `held`.
HELD_STREAM = """() => {
    const body = new ReadableStream({ start: (controller) => { window.held = controller; } });
    window.realFetch ??= fetch;
    window.fetch = async (url, options) => {
        if (!options.body) return realFetch(url, options);
        options.signal.onabort = () => held.error();
        return new Response(body);
    };
}"""

expect.set_options(timeout=30_000)


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


def visit(page, server):
    page.goto(server.url)
    expect(page.locator("#model")).not_to_be_empty()
    return page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def prompt(page):
    return page.get_by_label("Prompt", exact=True)


def configure(page, **settings):
    page.locator("#options summary").click()
    for name, value in settings.items():
        field = page.locator(f"[name={name}]")
        field.set_checked(value) if isinstance(value, bool) else field.fill(str(value))
    page.locator("#options summary").click()


def switch(page, mode):
    page.locator("#modes").get_by_text(mode).click()


def send(page, text):
    prompt(page).fill(text)
    page.keyboard.press("Enter")


def finish(page):
    expect(page.locator("#send")).to_be_enabled()


def ask(page, text):
    send(page, text)
    finish(page)


def race(page, text):
    switch(page, "Race")
    ask(page, text)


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


def ending(tokens=1, passes=1, seconds=1.0, drafted=None):
    accepted = max(0, tokens - 1 - passes)
    stats = {"new_tokens": tokens, "target_passes": passes, "decode_seconds": seconds, "accepted": accepted}
    stats["drafted"] = accepted if drafted is None else drafted
    last = event({"choices": [{"delta": {}, "finish_reason": "stop"}]})
    return last + event({"choices": [], "stats": stats}) + "data: [DONE]\n\n"


def mock(page, *streams, model="mock"):
    """The page also hears that these were the server's only requests."""
    waiting = list(streams)

    def status(route):
        own = {"model": model, "context_length": 4096, "temperature": 0, "speculates": True}
        route.fulfill(json=own | {"in_flight": 0, "submitted": len(streams) - len(waiting)})

    page.route(COMPLETIONS, lambda route: route.fulfill(body=waiting.pop(0)))
    page.route(STATUS, status)


def release(page, text):
    page.evaluate("text => held.enqueue(new TextEncoder().encode(text))", text)
