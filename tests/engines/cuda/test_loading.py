"""engine="cuda", as a user meets it."""

import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import command, families, gpu, tiny

import forerun
from forerun import ForerunError
from forerun.decoding.engine import Rows
from forerun.engines.cuda import engine, loading
from forerun.engines.cuda.coverage import require_covered
from forerun.engines.cuda.device import Device
from forerun.engines.cuda.logits import DeviceLogits
from forerun.errors import UnsupportedError
from forerun.loading import drafters
from forerun.loading.progress import Progress
from forerun.models import graph as op
from forerun.models.derived import filled
from forerun.tools.batch.identity import Identity, find_target


@pytest.fixture
def folder(tmp_path):
    return gpu.one_layer(tmp_path)


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(loading, "_is_invariant", lambda engine: True)


def test_a_drafter_on_the_gpu_changes_nothing_but_the_passes(folder, unchecked):
    with torch.inference_mode():
        model = forerun.load(folder, engine="cuda", draft=folder)
    settings = {"max_tokens": 4, "temperature": 0.8, "seed": 1, "logprobs": True}
    plain = model.generate([1, 2, 3], speculate=False, **settings)
    drafted = model.generate([1, 2, 3], draft_tokens=2, **settings)
    assert tiny.exact(drafted) == tiny.exact(plain)
    assert (drafted.stats.accepted, drafted.stats.target_passes, drafted.stats.cached_tokens) == (2, 1, 2)
    assert isinstance(model._frontend.pair.draft.engine, engine.CudaEngine)


@pytest.mark.large
def test_the_planner_beams_and_scores_run_on_it(folder):
    model, prompt = forerun.load(folder, engine="cuda", draft=folder), gpu.tokens(20)
    for settings in ({"max_tokens": 12, "logprobs": True}, {"max_tokens": 4, "num_beams": 2}):
        plain = model.generate(prompt, speculate=False, **settings)
        assert tiny.exact(model.generate(prompt, **settings)) == tiny.exact(plain)
    reply = model.generate(prompt, max_tokens=4, logprobs=True)
    assert model.score(prompt, reply.token_ids) == reply.logprobs
    assert model.score(prompt, [[1, 2], reply.token_ids]) == [model.score(prompt, [1, 2]), reply.logprobs]


@pytest.mark.large
def test_an_f16_gguf_file_gives_what_its_folder_gives(folder, unchecked, tmp_path):
    gguf_files = pytest.importorskip("support.gguf_files")
    gguf_files.save(tmp_path / "model.gguf", folder, "F16")
    ours, theirs = (forerun.load(each, engine="cuda") for each in (tmp_path / "model.gguf", folder))
    found, expected = ([each.logprob for each in model.score([1, 2], [3, 4])] for model in (ours, theirs))
    assert found == expected


def test_a_drafter_with_a_nan_and_a_file_with_a_hole_are_damaged(folder, unchecked):
    weights = folder / "model.safetensors"
    sound = weights.read_bytes()
    weights.write_bytes(sound[:-5000] + bytes(5000))
    with pytest.raises(ForerunError, match="are zeros"):
        forerun.load(folder, engine="cuda")
    weights.write_bytes(sound)
    drafter = shutil.copytree(folder, folder / "drafter")
    (drafter / weights.name).write_bytes(sound[:-5000] + b"\xff" * 4 + sound[-4996:])
    with pytest.raises(ForerunError, match="drafter has NaN"):
        forerun.load(folder, engine="cuda", draft=drafter)


def test_auto_never_picks_it(folder):
    assert not isinstance(forerun.load(folder)._frontend.engine, engine.CudaEngine)


def test_a_sibling_without_room_leaves_only_lookup(folder, unchecked, monkeypatch):
    monkeypatch.setattr(drafters, "sibling", lambda config: str(folder))
    monkeypatch.setattr(drafters, "_WORTH_A_COPY", 0)
    assert forerun.load(folder, engine="cuda")._frontend.pair.draft.name == f"{folder.name} and lookup"
    monkeypatch.setattr(Device, "free_memory", lambda device: 200_000)
    with pytest.warns(UserWarning, match="too little memory"):
        assert forerun.load(folder, engine="cuda")._frontend.pair.draft.name == "lookup"


def test_two_layers_pass_the_check_at_load_where_blas_rounds_a_row_by_its_place(tmp_path, monkeypatch):
    matmul = np.matmul

    def by_place(a, b, dtype):
        backwards = np.indices((len(a), b.shape[1])).sum(0) % 2
        return np.where(backwards, matmul(a[:, ::-1], b[::-1], dtype=dtype), matmul(a, b, dtype=dtype))

    monkeypatch.setattr(np, "matmul", by_place)
    folder = tiny.save(tmp_path, dtype=np.float16, num_hidden_layers=2)
    assert forerun.load(folder, engine="cuda", context_length=12).context_length == 12


def test_a_card_on_which_many_rows_differ_from_one_is_refused(folder, monkeypatch):
    assert forerun.load(folder, engine="cuda").context_length == 400
    row = DeviceLogits.row

    def drifting(logits, i):
        return row(logits, i) if len(logits.rows) == 1 else np.nextafter(row(logits, i), np.inf)

    monkeypatch.setattr(DeviceLogits, "row", drifting)
    with pytest.raises(ForerunError, match=r"many rows differs from passes of one.*engine='cpu'"):
        forerun.load(folder, engine="cuda", context_length=2)


@pytest.mark.parametrize(
    ("build", "present", "message"),
    [
        (None, False, "built without CUDA"),
        ("13.0", False, "no NVIDIA GPU"),
        ("13.0", True, r"T4 .* 7\.5.* 8\.0"),
    ],
)
def test_a_missing_or_old_card_is_named_before_any_file_is_sought(monkeypatch, build, present, message):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: present)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    with pytest.raises(ForerunError, match=f"{message}.*engine='cpu'"):
        forerun.load("./no such folder", engine="cuda")


def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.delitem(sys.modules, "forerun.engines.cuda.device")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ForerunError, match=r'triton.*pip install "forerun\[cuda\]"'):
        forerun.load(folder, engine="cuda")


def test_the_cards_memory_limits_the_weights_and_the_caches(folder, unchecked, monkeypatch):
    monkeypatch.setattr(Device, "free_memory", lambda device: 100_000)
    with pytest.raises(ForerunError, match=r"of memory on the .* 100 kB are free; close other programs"):
        forerun.load(folder, engine="cuda")
    # Three quarters of what the weights leave hold two pages, less a round's rows.
    free = iter([10**6, 10**6, 50_000])
    monkeypatch.setattr(Device, "free_memory", lambda device: next(free))
    assert forerun.load(folder, engine="cuda").context_length == 2 * 128 - 72


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError(), "needs over"),
        (RuntimeError("No C compiler."), r"not be built.*No C compiler"),
    ],
)
def test_a_failure_while_starting_is_one_line(folder, monkeypatch, error, message):
    def record(device, work):
        raise error

    monkeypatch.setattr(Device, "record", record)
    with pytest.raises(ForerunError, match=message):
        forerun.load(folder, engine="cuda")


@pytest.mark.parametrize(
    ("name", "cause"), [("qwen3 moe", "mixtures of experts"), ("qwen3.5", "recurrent layers")]
)
def test_other_families_go_to_transformers_and_say_so(name, cause):
    said = []
    assert target_of(families.saved(name), Progress(said.append)).engine == "transformers"
    assert said == [f"The cuda engine runs no {cause}; running it on the transformers engine."]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"quantize": "int8"}, "on the cpu engine"), ({"draft": "quantized"}, "no quantized copy")],
)
def test_it_quantizes_nothing(folder, options, message):
    with pytest.raises(ForerunError, match=message):
        forerun.load(folder, engine="cuda", **options)


def test_quantized_graphs_are_refused():
    graph = op.Graph([op.Embed(replace(filled(32), dtype="Q4_K"), "x")], 1, 2)
    with pytest.raises(ForerunError, match="cannot read Q4_K weights"):
        require_covered(graph)
    with pytest.raises(ForerunError, match="does not quantize"):
        require_covered(replace(graph, bits=8))


def test_an_operation_without_a_kernel_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="no kernel for Input"):
        require_covered(op.Graph([op.Input("x", 8)], 1, 2))


def test_it_returns_no_hidden_states(folder):
    model = gpu.engine(folder)
    assert model.traits.hidden_layers == 0
    with pytest.raises(ValueError, match="only logits"):
        model.run([Rows(model.open(), [1], [-1], 1, hidden_layers=[0])])


def test_a_batch_job_belongs_to_its_kind_of_card(folder):
    here = Identity(target_of(folder, Progress()), {}, None)
    assert here.target.engine == "cuda"
    there = replace(here, target=replace(here.target, instruction_set="NVIDIA A2"))
    assert here.difference(there) == "on the NVIDIA A2; use a card of that kind"


def test_ray_is_refused(tmp_path):
    status, _, err = command.forerun("batch", "in", "-o", tmp_path / "out", "--engine=cuda", "--ray")
    assert status == 2
    assert "get no GPU" in err


def target_of(folder, progress):
    unset = dict.fromkeys(("revision", "context_length", "quantize"))
    return find_target({"model": folder, "engine": "cuda", "trust_remote_code": False, **unset}, progress)
