"""One tour of the main features. Playwright cannot drive Debian's Firefox, so Mozilla's Marionette does."""

import pytest
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette
from support.page import program
from support.server import eventually

# Marionette's own profile already switches telemetry and updates off.
OFFLINE = {"network.dns.disabled": True, "network.proxy.type": 0, "network.trr.mode": 5}


@pytest.fixture
def firefox(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MOZ_DISABLE_NONLOCAL_CONNECTIONS", "1")
    own = {"headless": True, "prefs": OFFLINE, "gecko_log": str(tmp_path / "gecko.log")}
    firefox = Marionette(bin=program("firefox-esr"), app="fxdesktop", port=0, **own)
    try:
        firefox.start_session()
        yield firefox
    finally:
        firefox.cleanup()


def test_a_tour_in_firefox(firefox, server, thinker):
    def find(selector):
        return firefox.find_element("css selector", selector)

    def texts(selector):
        return [each.get_property("textContent") for each in firefox.find_elements("css selector", selector)]

    def unlock():
        eventually(find("#key").is_displayed)
        find("#key").send_keys("sésame", Keys.ENTER)
        eventually(lambda: texts("#model") != [""])

    def set_limit(tokens):
        find("#options summary").click()
        find("[name=max_tokens]").send_keys(Keys.BACK_SPACE * 3, tokens)
        find("#options summary").click()

    firefox.navigate(thinker.url)
    unlock()
    find("#options summary").click()
    find("[name=temperature]").send_keys("0,5")
    find("#prompt").send_keys("Sky?", Keys.ENTER, "A draft")
    eventually(find("#send").is_enabled)
    shown = ["Sky?", "The user asks about the sky.", "echo <b>\n", ": temperature 0.5"]
    firefox.refresh()
    assert texts(".question, #turns .reasoning, code, #chosen") == shown

    # Back must not undo a later visit.
    firefox.navigate(f"{thinker.url}/?again")
    eventually(find("#key").is_displayed)
    find("#prompt").send_keys(Keys.END, ", and more")
    firefox.go_back()
    assert texts(".question, #turns .reasoning, code, #chosen") == shown
    assert find("#prompt").get_property("value") == "A draft, and more"

    firefox.navigate(server.url)
    set_limit("")
    find("#prompt").send_keys("Hello", Keys.ENTER)
    eventually(lambda: texts("#turns .guessed"))
    find("#stop").click()
    eventually(find("#send").is_enabled)
    assert texts("#turns .note, #error") == ["Stopped.", ""]

    set_limit("20")
    find("label:has(#racing)").click()
    find("#prompt").send_keys("Hello", Keys.ENTER)
    eventually(find("#send").is_enabled)
    assert texts("#verdict strong") == ["Both texts are equal."]
