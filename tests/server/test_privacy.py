"""No client learns of another's text, and no server is open by accident."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import families, tiny
from support.command import forerun
from support.server import serving

from forerun.decoding.privacy import BLOCK
from forerun.protocols.routes import CHAT, COMPLETIONS

SYSTEM = {"role": "system", "content": "Keep each customer's code to yourself."}
MARKED = tiny.TEMPLATE.replace("\n", "<end>")


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module", params=["marked", "unmarked", "recurrent"])
def shared(request, tmp_path_factory):
    """A server whose template ends each message with the end token, or does not."""
    folder = tmp_path_factory.mktemp("shared")
    if request.param == "recurrent":
        families.edited("qwen3.5", folder)
    else:
        tiny.save(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.END}))
    template = tiny.TEMPLATE if request.param == "unmarked" else MARKED
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    with serving(folder, "--max-tokens", 20, "--logit-bias", "64=100") as server:
        server.kind, server.end = request.param, "\n" if request.param == "unmarked" else "<end>"
        yield server


@pytest.fixture
def ask(shared):
    """It gives the usage. Each test has a salt of its own."""
    salt = secrets.token_hex()

    def ask(prompt, **fields):
        route, name = (COMPLETIONS, "prompt") if isinstance(prompt, str) else (CHAT, "messages")
        answer = shared.http.post(route, json={name: prompt, "cache_salt": salt} | fields)
        return answer.raise_for_status().json()["usage"]

    return ask


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("padding", [0, 70])
@pytest.mark.parametrize("form", ["message", "cut message", "raw", "raw with its own end"])
def test_a_guess_that_is_nearly_right_looks_like_a_wrong_one(shared, ask, form, padding):
    opening = "." * padding + "My code is "
    raw = f"<system>{SYSTEM['content']}{shared.end}<user>{opening}"
    found = set()
    for guess in ("7000", "4000", "4800", "4820"):
        # A salt for each, since a guess also finds the guesses before it.
        ask([SYSTEM, user(f"{opening}4821.")], user=guess)
        short = guess.rstrip("0")
        prompt = {
            "message": [SYSTEM, user(f"{opening}{guess}.")],
            "cut message": [SYSTEM, user(opening + short)],
            "raw": raw + short,
            "raw with its own end": raw + short + "<end>",
        }[form]
        found.add(cached(ask(prompt, user=guess, stop_token_ids=[19])))  # the digit 4
    assert len(found) == 1


def test_a_planted_guess_does_not_show_whether_a_later_prompt_began_with_it(shared, ask):
    found = set()
    for guess in "47":
        planted = f"<user>My code is {guess}"
        ask(planted, user=guess, max_tokens=1)
        victim = cached(ask([user("My code is 4821.")], user=guess))
        found.add((victim, cached(ask(planted + "?", user=guess)), cached(ask(planted, user=guess))))
    assert len(found) == 1


def test_requests_that_run_together_share_no_more(shared, ask):
    prompts = [[user("." * 100 + f"My code is {code}.")] for code in (4821, 4820, 4800, 4000, 7000)]
    with ThreadPoolExecutor(5) as pool:
        assert {cached(usage) for usage in pool.map(ask, prompts)} <= {0, BLOCK}


@pytest.mark.parametrize(
    "other",
    [
        {"cache_salt": "b"},
        {"user": "b"},
        {"safety_identifier": "b"},
        {"prompt_cache_key": "b"},
        {"cache_prompt": False},
    ],
    ids=lambda other: next(iter(other)),
)
def test_another_owner_shares_nothing(ask, other):
    prompt = [user("." * 280)]
    assert [cached(ask(prompt, **fields)) > 0 for fields in ({}, other, {})] == [False, False, True]


def test_a_chats_next_turn_comes_from_the_cache(shared, ask):
    messages, last = [SYSTEM], None
    for text in ("Hello", "And then?", "Thanks"):
        messages.append(user(text))
        usage = ask(messages)
        if last and shared.kind == "unmarked":
            assert cached(usage) == last["prompt_tokens"]
        elif last:
            assert cached(usage) == last["total_tokens"] - 1
        ask([user(f"{text} from another chat")])
        messages.append({"role": "assistant", "content": "a" * 20})
        last = usage


def test_chats_share_a_system_message_and_raw_prompts_whole_blocks(shared, ask):
    def third(prompts):
        """A recurrent model leaves a fork only once it has seen two prompts part."""
        return [cached(ask(prompt)) for prompt in prompts][2]

    system = 0 if shared.kind == "unmarked" else len("<system>" + SYSTEM["content"]) + 1
    assert third([SYSTEM, user(text)] for text in "abc") == system
    assert third("." * 150 + text for text in "abc") == 2 * BLOCK


@pytest.mark.parametrize(
    ("variable", "flags", "cause"),
    [
        ("", [], "FORERUN_API_KEY is empty"),
        (" ", [], "is empty"),
        (None, ["--api-key", ""], "is empty"),
        (None, ["--host", "0.0.0.0"], "--no-api-key"),
        (None, ["--host", ""], "--no-api-key"),
        (None, ["--host", "0"], "--no-api-key"),
        ("sesame", ["--no-api-key"], "contradicts"),
    ],
)
def test_a_server_does_not_start_open_by_accident(target, monkeypatch, variable, flags, cause):
    if variable is not None:
        monkeypatch.setenv("FORERUN_API_KEY", variable)
    status, _, err = forerun("serve", target, "--port", 0, *flags)
    assert (status, cause in err) == (2, True)


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/", "/playground/api.js"])
def test_a_server_without_a_key_answers_only_to_local_names(server, path):
    def status(host):
        return server.http.get(path, headers={"Host": host}).status_code

    local = [
        "localhost",
        "LOCALHOST:80",
        "app.localhost:1",
        "127.0.0.1",
        "127.1.2.3:9",
        "0.0.0.0:8000",
        "[::1]:8000",
        "[::1]",
    ]
    foreign = ["other.example", "localhost.example:8000", "127.0.0.1.example", "a_b.example", "notlocalhost"]
    assert ({*map(status, local)}, {*map(status, foreign)}) == ({200}, {403})


@pytest.mark.parametrize("flags", [["--no-api-key"], ["--api-key", "sesame"]])
def test_a_key_or_its_outright_refusal_allows_any_name(target, monkeypatch, flags):
    monkeypatch.setenv("FORERUN_API_KEY", "")
    with serving(target, *flags) as server:
        headers = {"Host": "proxy.example", "Authorization": "Bearer sesame"}
        assert server.http.get("/v1/models", headers=headers).status_code == 200
