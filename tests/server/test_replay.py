"""A response's `seed` and `system_fingerprint`."""

import json
import re
import shutil
from collections import defaultdict
from datetime import datetime
from types import SimpleNamespace

import pytest
from support import gguf_files, tiny
from support.server import CHAT, HELLO

import forerun
from forerun.frontend import fingerprint as ingredients
from forerun.protocols.replay import replay_fields
from forerun.protocols.route import Service
from forerun.protocols.routes import COMPLETIONS, prepare_call
from forerun.text.template import chat_template
from forerun.tools.batch.answering import answer
from forerun.tools.batch.asking import Defaults
from forerun.tools.batch.lines import Line

SAMPLED = {"temperature": 1, "max_tokens": 12, "n": 2}
BODIES = {
    CHAT: SAMPLED | {"messages": HELLO},
    COMPLETIONS: SAMPLED | {"prompt": ["ab", "cd", "ab"], "echo": True, "logprobs": 0},
}


def ask(server, route, body):
    """The seed, the fingerprint and each choice's text."""
    response = server.http.post(route, json=body).raise_for_status()
    parts = re.findall(r"^data: (\{.*)", response.text, re.MULTILINE) or [response.text]
    chunks, texts = [*map(json.loads, parts)], defaultdict(str)
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        said = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        texts[choice["index"]] += said.get("content") or ""
    [(seed, fingerprint)] = {(chunk["seed"], chunk["system_fingerprint"]) for chunk in chunks}
    return seed, fingerprint, texts


def load(model, **options):
    return forerun.load(model, **{"draft": "lookup", "threads": 1} | options)


def fingerprint(model, defaults=None, route=CHAT, **body):
    service = Service(model._frontend, defaults or {})
    return replay_fields(service, prepare_call(service, route, BODIES[route] | body).jobs)[
        "system_fingerprint"
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_the_seed_that_was_drawn_replays_every_choice(server, route, stream):
    body = BODIES[route] | {"stream_options": {"include_usage": True}}
    seed, _, texts = first = ask(server, route, body | {"stream": stream})
    assert len(set(texts.values())) == len(texts) == (2 if route == CHAT else 6)
    for streamed in (False, True):
        assert ask(server, route, body | {"stream": streamed, "seed": seed}) == first
    assert ask(server, route, body | {"seed": -1})[2] != texts


def test_a_request_that_only_scores_has_no_seed(server):
    assert ask(server, COMPLETIONS, BODIES[COMPLETIONS] | {"max_tokens": 0})[0] is None


def test_a_server_replays_a_batch_s_record(server, library):
    line = json.dumps({"custom_id": "a", "url": CHAT, "body": BODIES[CHAT]}).encode()
    [answered] = answer(library._frontend, [Line(1, "", line)], Defaults())
    body = json.loads(answered.records[0].data)["response"]["body"]
    texts = {choice["index"]: choice["message"]["content"] for choice in body["choices"]}
    replayed = ask(server, CHAT, BODIES[CHAT] | {"seed": body["seed"]})
    assert replayed == (body["seed"], body["system_fingerprint"], texts)
    assert re.fullmatch("fp_[0-9a-f]{16}", body["system_fingerprint"])


def test_what_changes_only_the_speed_leaves_the_fingerprint(library, target, tmp_path, isa):
    moved = shutil.copytree(target, tmp_path / "moved")
    model = load(moved, threads=2, draft=target, cache_gb=0.01)
    usual = fingerprint(library)
    assert fingerprint(model, {"draft_tokens": 2, "seed": 5}, temperature=0.5) == usual
    assert fingerprint(model, {"speculate": False}, COMPLETIONS) == usual


def test_all_else_outside_the_request_changes_the_fingerprint(library, target, tmp_path, monkeypatch):
    def tokenizer_config(**fields):
        config = json.dumps({"chat_template": tiny.TEMPLATE} | fields)
        return lambda folder: (folder / "tokenizer_config.json").write_text(config)

    changes = [
        lambda folder: tiny.save(folder, seed=1),
        lambda folder: tiny.save(folder, generation={"top_k": 5}),
        lambda folder: tiny.save(folder, generation={"eos_token_id": 5}),
        lambda folder: tiny.save_tokenizer(folder, reverse=True),
        tokenizer_config(chat_template=tiny.TEMPLATE + " "),
        tokenizer_config(eos_token="<end>"),
        tokenizer_config(pad_token="<end>"),
    ]
    seen = [fingerprint(library, each) for each in ({}, {"top_k": 5}, {"top_k": 6}, {"logit_bias": {5: 1.0}})]
    for index, change in enumerate(changes):
        change(folder := shutil.copytree(target, tmp_path / str(index)))
        seen.append(fingerprint(load(folder)))
    (template := tmp_path / "template").write_text("{{ messages }}")
    for options in ({"context_length": 99}, {"quantize": "int8"}, {"chat_template": template}):
        seen.append(fingerprint(load(target, **options)))
    monkeypatch.setattr(ingredients, "distributions", lambda name: [SimpleNamespace(version="0")])
    seen.append(fingerprint(load(target)))
    assert len(set(seen)) == len(seen)


def test_a_gguf_tokenizer_s_own_rules_change_the_fingerprint(target, tmp_path):
    def of(name, **fields):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
        return fingerprint(load(gguf_files.save(tmp_path / f"{name}.gguf", target, metadata=metadata)))

    ended = {"eos_token_id": tiny.END}
    assert of("a", **ended) != of("b", **ended, add_eos_token=True)
    scored = [{"model": "llama", "add_bos_token": False, "scores": [score] * 259} for score in (0.0, 1.0)]
    assert of("c", **scored[0]) != of("d", **scored[1])


def test_the_drafter_counts_only_where_it_can_change_a_token(target):
    models = load(target), load(target, draft="quantized")

    def count(**body):
        return len({fingerprint(model, **body) for model in models})

    assert count(rule="rejection") == count(rule="rejection", temperature=0, lenience=0.5) == 2
    assert count() == count(rule="rejection", temperature=0) == count(rule="rejection", speculate=False) == 1
    defaults = {}, {"draft_tokens": 2}, {"speculate": False}
    assert len({fingerprint(models[0], each, rule="rejection") for each in defaults}) == 3


@pytest.mark.parametrize(
    ("written", "count"),
    [
        ("'no date'", 1),
        ("strftime_now('%Y')", 1),
        ("strftime_now('%' ~ 'd')", 2),
        ("strftime_now('%d %H')", 3),
    ],
)
def test_a_date_counts_as_finely_as_the_template_writes_it(target, tmp_path, monkeypatch, written, count):
    (template := tmp_path / "template").write_text("{{ messages }}{{ " + written + " }}")
    model, chats, completions = load(target, chat_template=template), set(), set()
    for now in (datetime(2030, 1, 1, 8), datetime(2030, 1, 1, 9), datetime(2030, 1, 2, 9)):
        monkeypatch.setattr(chat_template, "datetime", SimpleNamespace(now=lambda now=now: now))
        chats.add(fingerprint(model))
        completions.add(fingerprint(model, route=COMPLETIONS))
    assert (len(chats), len(completions)) == (count, 1)
