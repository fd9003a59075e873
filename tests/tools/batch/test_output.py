import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from support import tiny

from forerun.decoding.request import Stats
from forerun.errors import ForerunError
from forerun.frontend.reply import Reply
from forerun.tools.batch.asking import Defaults
from forerun.tools.batch.identity import Identity, Target, digest_model, identify
from forerun.tools.batch.lines import read_lines
from forerun.tools.batch.output import Output, hold_files
from forerun.tools.batch.records import error_record, reply_record, response_record, starts_a_record
from forerun.tools.batch.source import Cursor, Source
from forerun.tools.batch.survey import survey
from forerun.tools.batch.tables.template import Template

JOB = Identity(Target("abc", "cpu", "avx2"), {"seed": 1}, None)
INPUT = '{"prompt": "a"}\n{"id": -1.5e-9, "prompt": "b"}\n{"id": [null, "é"], "prompt": "c"}\n'


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").write_text(INPUT)
    return tmp_path / "in"


@contextmanager
def opened(source, identity=JOB, name="out"):
    with hold_files(source.with_name(name), source) as held:
        yield Output(*held, survey(source, Defaults()), identity)


def record(line, failing):
    row = json.loads(line.data)
    if row["prompt"] in failing:
        return error_record(line, row, ForerunError("No."))
    return reply_record(line, row, Reply(row["prompt"] + ' "é🙂', [1], None, "stop", 1, Stats()))


def run(source, identity=JOB, failing=""):
    """Answers what is left by repeating it. Returns how many lines that was."""
    with opened(source, identity) as output:
        lines = list(Cursor(Source(source)).read(output.left()))
        for line in lines:
            output.add([record(line, failing)], context=64)
        output.finish()
        assert output.failed == len(failing)
        return len(lines)


def said(folder):
    return "".join(json.loads(line).get("text", "-")[0] for line in (folder / "out").read_text().splitlines())


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def refusal(source, identity=JOB):
    before = files(source.parent)
    with pytest.raises(ForerunError) as error:
        run(source, identity)
    assert files(source.parent) == before
    return str(error.value)


@pytest.mark.parametrize("zeros", [b"", b"\0" * 9])
def test_a_kill_at_any_byte_loses_and_doubles_nothing(source, tmp_path, zeros, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)
    assert run(source) == 3
    whole = files(tmp_path)
    out, job = whole["out"], whole["out.job"]
    cuts = [(out[:size] + zeros * (size < len(out)), job) for size in range(len(out) + 1)]
    for size in range(len(job)):
        told = max(0, job[:size].count(b"\n") - 1)
        cuts.append((b"".join(out.splitlines(keepends=True)[:told]), job[:size]))
    for cut_out, cut_job in cuts:
        (tmp_path / "out").write_bytes(cut_out)
        (tmp_path / "out.job").write_bytes(cut_job)
        assert run(source) == 3 - cut_out.count(b"\n")
        assert files(tmp_path) == whole


def test_the_input_may_be_saved_again_and_grow(source, tmp_path):
    run(source)
    source.write_text("\ufeff" + INPUT.replace("\n", "\r\n\r\n") + '{"prompt": "d"}')
    assert run(source) == 1
    assert said(tmp_path) == "abcd"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("in", "\n" + INPUT.replace('"c"', '"x"'), "line 4 differs"),
        ("in", INPUT[:16], "fewer lines"),
        ("out", INPUT, "Line 1 of"),
        ("out", "my notes", "Line 1 of"),
        ("out", '{"my": "notes"}', "Line 1 of"),
        ("out.job", "my notes", "is damaged"),
        ("out.job", '{"forerun_batch": 3}\n', "a later Forerun"),
    ],
)
def test_files_that_do_not_belong_together_are_refused_and_left_alone(source, tmp_path, name, text, cause):
    run(source)
    (tmp_path / name).write_text(text)
    assert cause in refusal(source)


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("out", lambda text: text.replace('"text": "c', '"text": "x'), "Line 3 of"),
        ("out", lambda text: text + '{"text": "mine', "Line 4 of"),
        ("out", lambda text: text[: text.index("\n") + 1] + "{'mine': 1}", "Line 2 of"),
        ("out.job", lambda text: text + "my notes", "is damaged"),
    ],
)
def test_what_somebody_has_added_is_not_cut_off(source, tmp_path, name, edit, cause):
    run(source)
    (tmp_path / name).write_text(edit((tmp_path / name).read_text()))
    assert cause in refusal(source)


@pytest.mark.parametrize("entries", [0, 3])
@pytest.mark.parametrize("bare", [False, True], ids=["whole header", "identity alone"])
def test_a_new_file_beside_an_old_job_file_does_not_pass_for_a_torn_record(source, tmp_path, entries, bare):
    run(source)
    torn = (tmp_path / "out").read_text()[:40]
    header, *told = map(json.loads, (tmp_path / "out.job").read_text().splitlines())
    if bare:
        del header["opening"], header["context"]
    (tmp_path / "out.job").write_text("".join(json.dumps(each) + "\n" for each in [header, *told[:entries]]))
    mine = [
        "{'mine': 'only copy'}",
        '{"mine": "only',
        '{"text": "a", "mine',
        '{"id": 1, "b',
        '{"text": "é',
        " ",
    ]
    for text in mine + ['{"text": "only copy'] * (not bare or not entries):
        (tmp_path / "out").write_text(text)
        assert "Line 1 of" in refusal(source)
    (tmp_path / "out").write_text(torn * bool(entries))
    assert run(source) == 3


def test_every_start_of_every_kind_of_record_passes_for_torn(source):
    for line in read_lines(source):
        for whole in (
            record(line, ""),
            record(line, "abc"),
            response_record(line, {"custom_id": "é"}, 200, {}),
        ):
            assert all(starts_a_record(whole.data[:size].decode()) for size in range(len(whole.data)))


def test_a_failed_line_is_tried_until_it_has_a_reply_and_may_be_mended(source, tmp_path):
    run(source, failing="ac")
    before = files(tmp_path)
    assert (run(source, failing="ac"), files(tmp_path)) == (2, before)
    source.write_text(INPUT.replace('"c"', '"x"') + '{"prompt": "d"}')
    assert (run(source, failing="a"), said(tmp_path)) == (3, "-bxd")
    assert (run(source), said(tmp_path), run(source)) == (1, "abxd", 0)
    assert files(tmp_path).keys() == before.keys()


def test_a_kill_while_a_record_is_replaced_loses_nothing(source, tmp_path):
    run(source, failing="b")
    old = (tmp_path / "out").read_bytes()
    run(source)
    whole = files(tmp_path)
    (tmp_path / "out").write_bytes(old)  # The job file is replaced first.
    assert (run(source), files(tmp_path)) == (1, whole)


def test_a_replaced_output_keeps_its_link_its_mode_and_its_lock(source, tmp_path):
    (tmp_path / "real").touch(0o640)
    (tmp_path / "out").symlink_to("real")
    run(source, failing="b")
    with opened(source) as output:
        output.add([record(line, "") for line in Cursor(Source(source)).read(output.left())], context=64)
        assert "Another run" in refusal(source)
    assert (said(tmp_path), (tmp_path / "out").is_symlink()) == ("abc", True)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("real", "out.job")] == [0o640] * 2


def test_errors_alone_block_neither_another_input_nor_other_settings(source, tmp_path):
    run(source, failing="abc")
    assert run(source, replace(JOB, settings={}), failing="abc") == 3
    source.write_text('{"prompt": "x"}')
    assert (run(source, replace(JOB, settings={})), said(tmp_path)) == (1, "x")


def test_somebody_elses_file_is_left_alone(source, tmp_path):
    (tmp_path / "out").write_text('{"prompt": ')
    assert "has no out.job" in refusal(source)
    (tmp_path / "out").write_text("")
    for mine in ("#!/bin/sh", "\0" * 99 + "a disk's image"):
        (tmp_path / "out.job").write_text(mine)
        assert "not Forerun's" in refusal(source)
    (tmp_path / "out.job").unlink()
    (tmp_path / "out.job").symlink_to("out")
    assert "is a link to" in refusal(source)


@pytest.mark.parametrize(
    ("other", "way_out"),
    [
        (replace(JOB, target=Target("xyz", "cpu", "avx2")), "another model"),
        (replace(JOB, target=Target("abc", "transformers", None)), "--engine cpu"),
        (replace(JOB, settings={}), "with --seed 1"),
        (replace(JOB, settings={"seed": 1, "top_p": 0.5}), "without --top-p"),
    ],
)
def test_another_job_is_refused_until_the_output_is_deleted(source, tmp_path, other, way_out):
    run(source)
    assert way_out in refusal(source, other)
    (tmp_path / "out").unlink()
    assert [run(source, other), run(source, other)] == [3, 0]


@pytest.mark.parametrize("rejection", [False, True])
def test_the_drafter_counts_only_under_rejection(rejection):
    def job(draft, **settings):
        loading = {"draft": draft, "context_length": None, "quantize": None}
        return identify(JOB.target, loading, Defaults(settings), rejection=rejection)

    assert bool(job("lookup").difference(job("quantized"))) == rejection
    assert bool(job("lookup").difference(job("lookup", draft_tokens=2))) == rejection
    assert bool(job("lookup").difference(job("lookup", speculate=False))) == rejection
    assert not job("lookup", speculate=True).difference(job("lookup"))
    assert job("lookup").difference(job("lookup", temperature=0.0))


def test_two_runs_cannot_share_an_output(source, tmp_path):
    with opened(source):
        assert "Another run" in refusal(source)
    assert run(source) == 3


@pytest.mark.parametrize("name", ["out", "out.job"])
@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_the_input_is_never_written_under_another_name(source, tmp_path, name, link):
    link(tmp_path / name, source)
    assert "overwrite the input" in refusal(source)


def test_a_model_is_known_by_its_files_and_not_their_place(target, tmp_path):
    def retune(tensors):
        tensors["model.layers.1.self_attn.v_proj.weight"] += 0.1

    moved = shutil.copytree(target, tmp_path / "moved")
    (moved / "README.md").write_text("notes")
    assert digest_model(moved) == digest_model(target)
    others = [
        tiny.save(tmp_path / "tuned", edit=retune),
        tiny.save(tmp_path / "sampling", generation={"do_sample": True}),
        tiny.save(tmp_path / "shards", shards=2),
        tiny.save(tmp_path / "tuned shards", shards=2, edit=retune),
    ]
    assert len({digest_model(folder) for folder in [target, *others]}) == 5


def test_format_1_is_still_resumed(tmp_path):
    """These files stand for users' own: never write them again."""
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "job")
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text("{}")
    (model / "model.safetensors").write_bytes(bytes(range(251)) * 9000)
    settings = {"max_tokens": 3, "temperature": 0.5, "logit_bias": {9: 1.0, 10: -2.0}, "stop": ("x",)}
    identity = identify(
        Target(digest_model(model), "cpu", None),
        {"draft": "lookup", "context_length": 64, "quantize": None},
        Defaults(settings, "Be brief."),
        rejection=True,
    )
    with opened(folder / "in.jsonl", identity, "out.jsonl") as output:
        assert [line.number for line in Cursor(Source(folder / "in.jsonl")).read(output.left())] == [5]
        assert (output.done, output.failed) == (3, 1)
    assert len([json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]) == 3


def test_format_1_is_still_resumed_after_a_kill_while_a_record_was_replaced(source, tmp_path):
    """Its header has the optional fields. Never write these files again either."""
    for suffix in ("", ".job"):
        shutil.copy(
            Path(__file__).with_name("format_1") / f"replacing.jsonl{suffix}", tmp_path / f"out{suffix}"
        )
    with opened(source) as output:
        assert (output.done, output.failed, output.context) == (3, 1, 64)
    assert (run(source), said(tmp_path)) == (1, "abc")


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_format_2_is_still_resumed(tmp_path, name):
    """Its input is a table. Never write these files again."""
    folder = shutil.copytree(Path(__file__).with_name("format_2"), tmp_path / "job")
    schema = {"type": "array", "maxItems": 1, "items": {"type": "integer"}}
    template = Template.parse("Shorten: {Review text}")
    defaults = Defaults({"max_tokens": 24, "seed": 1, "schema": schema}, template=template)
    loading = {"draft": "lookup", "context_length": None, "quantize": None}
    identity = identify(Target("bab82151dde0580d", "cpu", None), loading, defaults, rejection=False)
    with hold_files(folder / "out.jsonl", folder / name) as held:
        output = Output(*held, survey(folder / name, defaults), identity)
        assert (output.done, output.failed, list(output.left())) == (3, 1, [3])
