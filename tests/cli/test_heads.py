"""Each command with a draft head."""

import json

import pytest
from click.testing import CliRunner
from support import batch, dflash, mtp
from support.command import forerun
from support.server import HELLO, serving

import forerun as library
from forerun.cli.main import app

CHAIN = ["--max-tokens", 12, "--draft-tokens", 3, "--temperature", 0]


@pytest.fixture(scope="module")
def model():
    return mtp.saved(mtp.DENSE)


@pytest.fixture(scope="module")
def head(model):
    return dflash.random_head("dspark", model)


@pytest.fixture(params=["MTP", "DSpark"])
def draft(request, head):
    return "auto" if request.param == "MTP" else head


@pytest.fixture(scope="module")
def plain(model):
    return library.load(model, draft="lookup").generate(HELLO, max_tokens=12, temperature=0, speculate=False)


def output(*arguments, stdin=None):
    result = CliRunner().invoke(app, [*map(str, arguments), "--threads", "1"], stdin, catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_a_reply_is_drafted_and_stays_the_plain_one(model, draft, plain):
    for command in ["generate", "Hello"], ["chat"]:
        stdin = "Hello\n" * (command == ["chat"])
        reply = json.loads(output(*command, "-m", model, "--draft", draft, *CHAIN, "--json", stdin=stdin))
        assert reply["token_ids"] == plain.token_ids
        assert reply["stats"]["drafted"] > 12


def test_bench_and_analyze_name_the_head_and_give_its_figures(model, draft):
    flags = ["-m", model, "--draft", draft, "--limit", 1, "--max-tokens", 8]
    name = "its MTP layer" if draft == "auto" else draft.name
    bench, analysis = output("bench", *flags), output("analyze", *flags)
    assert all(each in bench for each in (f"drafted by {name}", "1/1", "Drafter:"))
    assert all(each in analysis for each in (name, "Its chance of at least"))
    assert ("all at once" in analysis) == (draft != "auto")


def test_the_server_drafts_with_a_head(model, head, plain):
    with serving(model, "--draft", head) as server:
        reply = server.client.chat.completions.create(
            model=model.name, messages=HELLO, max_tokens=12, temperature=0, extra_body={"draft_tokens": 3}
        )
        assert reply.choices[0].message.content == plain.text
        assert f"drafted by {head.name}" in server.log.read_text()


def test_a_batch_resumes_with_another_head(model, head, tmp_path):
    rows, out = batch.seeded(4, 12), tmp_path / "out"
    command = ["batch", batch.write(tmp_path / "in", rows), "-o", out, "-m", model]
    assert forerun(*command, "--draft", head)[0] == 0
    out.write_bytes(b"".join(out.read_bytes().splitlines(keepends=True)[:2]))
    assert forerun(*command, "--draft", "auto")[0] == 0
    assert batch.read(out) == batch.generated(model, rows, speculate=False)
