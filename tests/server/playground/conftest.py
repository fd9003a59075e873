import pytest
from playwright.sync_api import sync_playwright
from support import scripted, tiny
from support.page import program, visit
from support.server import serving

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """With no end token and this context, a reply without a limit outlasts any test."""
    with serving(tiny.save(tmp_path_factory.mktemp("endless"), max_position_embeddings=200_000)) as server:
        yield server


@pytest.fixture(scope="package")
def thinker(tmp_path_factory):
    """It thinks, answers with code, needs a key, has a context of 120 tokens and never speculates."""
    answer = ["\n\nLike this:\n``", "`sh\necho", " <b>\n```"]
    folder = scripted.save(tmp_path_factory.mktemp("thinker"), [*scripted.THOUGHT, *answer])
    with serving(folder, "--api-key", "sésame", "--context-length", 120, "--no-speculate") as server:
        yield server


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium-headless-shell"), args=OFFLINE)


@pytest.fixture(scope="package")
def desktop(browser):
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def watch():
    """Fails the test if a script in that tab throws, or breaks the server's content security policy."""
    faults, pages = [], []

    def watch(page):
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        pages.append(page)
        return page

    yield watch
    for page in pages:
        page.close()
    assert not faults


@pytest.fixture
def blank(desktop, watch):
    return watch(desktop.new_page())


@pytest.fixture
def page(blank, server):
    return visit(blank, server)


@pytest.fixture
def timed(browser, watch, server):
    """Its clock moves only when it is told to."""
    page = watch(browser.new_page())
    page.clock.install(time=0)
    page.clock.pause_at(1000)
    return visit(page, server)


@pytest.fixture
def unlocked(blank, thinker):
    blank.goto(thinker.url)
    blank.get_by_label("API key").fill("sésame")
    blank.keyboard.press("Enter")
    blank.get_by_label("API key").wait_for(state="hidden")
    return blank
