import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import tiny

from forerun.errors import ForerunError
from forerun.tools.batch.asking import Defaults
from forerun.tools.batch.identity import Identity, Target, digest_model, identify
from forerun.tools.batch.lines import read_lines
from forerun.tools.batch.output import open_output
from forerun.tools.batch.records import Record

JOB = Identity(Target("abc", "cpu", "avx2"), {"seed": 1}, None)
INPUT = "".join(f'{{"prompt": "{letter}"}}\n' for letter in "abc")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").write_text(INPUT)
    return tmp_path / "in"


def run(source, identity=JOB):
    """Answers what is left by repeating it, and fails for "b". Returns how many lines that was."""
    with open_output(source.with_name("out"), source) as output:
        start, before = output.resume(identity), output.done
        for line in read_lines(source, start) if start else ():
            output.append([Record(line.digest, line.data, b'"b"' in line.data)])
        assert output.failed == 1
        return output.done - before


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def refusal(source, identity=JOB):
    before = files(source.parent)
    with pytest.raises(ForerunError) as error:
        run(source, identity)
    assert files(source.parent) == before
    return str(error.value)


@pytest.mark.parametrize("zeros", [b"", b"\0" * 9])
def test_a_kill_at_any_byte_loses_and_doubles_nothing(source, tmp_path, zeros):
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
    assert (tmp_path / "out").read_text() == INPUT + '{"prompt": "d"}\n'


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("in", "\n" + INPUT.replace('"c"', '"x"'), "line 4 differs"),
        ("in", INPUT[:16], "fewer lines"),
        ("out", INPUT.replace('"c"', '"x"'), "Line 3 of"),
        ("out", INPUT + '{"mine', "Line 4 of"),
        ("out", "my notes", "Line 1 of"),
        ("out", '{"my": "notes"}', "Line 1 of"),
        ("out.job", "my notes", "is damaged"),
        ("out.job", '{"forerun_batch": 2}\n', "a later Forerun"),
    ],
)
def test_files_that_do_not_belong_together_are_refused_and_left_alone(source, tmp_path, name, text, cause):
    run(source)
    (tmp_path / name).write_text(text)
    assert cause in refusal(source)


def test_somebody_elses_file_is_left_alone(source, tmp_path):
    (tmp_path / "out").write_text('{"prompt": ')
    assert "has no out.job" in refusal(source)
    (tmp_path / "out").write_text("")
    (tmp_path / "out.job").write_text("#!/bin/sh")
    assert "not Forerun's" in refusal(source)


@pytest.mark.parametrize(
    ("other", "way_out"),
    [
        (replace(JOB, target=Target("xyz", "cpu", "avx2")), "another model"),
        (replace(JOB, target=Target("abc", "transformers", None)), "--engine cpu"),
        (replace(JOB, target=Target("abc", "cpu", "portable")), "FORERUN_ISA=avx2"),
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
    assert job("lookup").difference(job("lookup", temperature=0.0))


def test_two_runs_cannot_share_an_output(source, tmp_path):
    with open_output(tmp_path / "out", source):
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
        Target(digest_model(model), "cpu", "portable"),
        {"draft": "lookup", "context_length": 64, "quantize": None},
        Defaults(settings, "Be brief."),
        rejection=True,
    )
    with open_output(folder / "out.jsonl", folder / "in.jsonl") as output:
        assert output.resume(identity).number == 5
        assert (output.done, output.failed) == (3, 1)
    assert len([json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]) == 3
