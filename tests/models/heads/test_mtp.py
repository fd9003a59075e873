"""Qwen3.5's MTP layer in each stored form, against transformers' `MtpLayer`."""

import json
import time
from dataclasses import replace

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import drafts, families, gguf_files, mtp, tiny
from support.mtp import DENSE, MULTIMODAL, SPARSE

import forerun
from forerun.engines.cpu.engine import CpuEngine
from forerun.errors import ForerunError
from forerun.models.checkpoint import read_checkpoint
from forerun.models.derived import Derived, constant, floats
from forerun.models.families import build_graph, read_graph
from forerun.models.fields import Tensors
from forerun.models.gguf.model import read_gguf
from forerun.models.heads import mtp as reader

pytestmark = pytest.mark.filterwarnings("error:Ignoring unknown fields")

TOLERANCE, FAULTY = 0.01, 0.5  # in log-probabilities; the KV cache holds 16 bits
FC = "mtp.fc.weight"


def stored(name, form, folder):
    """The target and its draft."""
    match form:
        case "inside":
            return mtp.saved(name), "auto"
        case "inside, experts one by one":
            return mtp.inside(name, folder, mtp.one_by_one), "auto"
        case "inside a GGUF file":
            return gguf_files.write(folder / "model.gguf", *mtp.translated(name, folder)), "auto"
        case "side file":
            metadata, tensors = mtp.translated(name, folder)
            side_file = gguf_files.write(
                folder / "mtp-model.gguf", metadata, mtp.side_file(metadata, tensors)
            )
            return families.saved(name), side_file
    return families.saved(name), mtp.alone(name, folder, form)


def predictions(target, draft="auto"):
    with pytest.MonkeyPatch.context() as patch:
        drafts.unquantized(patch)
        with forerun.load(target, draft=draft, threads=1) as model:
            return drafts.predictions(model)


def errors(name, found, **fault):
    return [abs(each.logprobs - mtp.logprobs(name, each.tokens, each.path, **fault)).max() for each in found]


FORMS = ["inside", "inside a GGUF file", "side file", "qwen", "speculators", "mlx"]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, form) for name in (DENSE, SPARSE) for form in FORMS),
        (SPARSE, "inside, experts one by one"),
        (MULTIMODAL, "inside"),
        (MULTIMODAL, "qwen"),
    ],
)
def test_logits_are_those_of_the_reference(name, form, tmp_path):
    found = predictions(*stored(name, form, tmp_path))
    assert [(each.moment, each.path) for each in found] == [
        (moment, path) for moment in drafts.MOMENTS for path in drafts.PATHS
    ]
    assert max(errors(name, found)) < TOLERANCE


@pytest.mark.parametrize(("family", "width"), [(DENSE, 256), (SPARSE, 96)])
def test_a_quantized_gguf_file_drafts_with_its_own_layer(family, width, tmp_path):
    with mtp.variant(family, hidden_size=width) as name:
        file = gguf_files.write(tmp_path / "model.gguf", *mtp.translated(name, tmp_path), "Q8_0")
        assert max(errors(name, predictions(file))) < FAULTY
    usual = {"prompt": "Hello", "max_tokens": 12, "temperature": 1, "seed": 1, "logprobs": True}
    with forerun.load(file, threads=1) as model:
        reply = model.generate(**usual, draft_tokens=3)
        assert tiny.exact(reply) == tiny.exact(model.generate(**usual, speculate=False))
    assert reply.stats.drafted > 12


@pytest.mark.parametrize("name", [DENSE, SPARSE])
def test_the_comparison_sees_a_tap_that_is_off_by_one_layer(name, monkeypatch):
    right = reader.mtp

    def early(*given):
        head = right(*given)
        return replace(head, taps=[head.taps[0] - 1])

    monkeypatch.setattr(reader, "mtp", early)
    found = predictions(mtp.saved(name))
    assert min(errors(name, found)) > FAULTY
    assert max(errors(name, found, tap=-2)) < TOLERANCE


@pytest.mark.parametrize("name", [DENSE, SPARSE])
def test_the_comparison_sees_tokens_that_are_shifted_against_the_states(name):
    assert min(errors(name, predictions(mtp.saved(name)), shift=0)) > FAULTY


@pytest.mark.parametrize("name", [DENSE, SPARSE])
def test_the_comparison_sees_swapped_halves_of_fc(name, tmp_path):
    folder = mtp.inside(name, tmp_path, lambda tensors: tensors.update({FC: np.roll(tensors[FC], 78, 1)}))
    assert min(errors(name, predictions(folder))) > FAULTY


def tokens_a_pass(model, **settings):
    """On prompts that training left out. Every reply must have the plain tokens."""
    tokens = passes = 0
    for starts in ((0, 5), (3, 23), (30, 40), (7, 42)):
        usual = {"prompt": mtp.prompt(*starts), "max_tokens": 48, "temperature": 0, "logprobs": True}
        reply = model.generate(**usual, **settings)
        assert tiny.exact(reply) == tiny.exact(model.generate(**usual, speculate=False))
        tokens, passes = tokens + len(reply.token_ids) - 1, passes + reply.stats.target_passes
    return tokens / passes


def test_a_trained_head_gets_three_tokens_a_pass_where_lookup_gets_one():
    with forerun.load(mtp.trained(), threads=1) as model:
        assert tokens_a_pass(model, draft_tokens=7) >= 3
    with forerun.load(mtp.trained(), draft="lookup", threads=1) as model:
        assert tokens_a_pass(model, draft_tokens=7) < 1.5


def test_the_planner_gets_three_tokens_a_pass_from_a_trained_head(monkeypatch):
    now, run = [0.0], CpuEngine.run

    def timed(engine, batch):
        cost = 1 if engine is model._frontend.engine else 0.05
        now[0] += cost * (1 + 0.02 * sum(len(rows.tokens) for rows in batch))
        return run(engine, batch)

    with forerun.load(mtp.trained(), threads=1) as model:
        monkeypatch.setattr(CpuEngine, "run", timed)
        monkeypatch.setattr(time, "perf_counter", lambda: now[0])
        assert tokens_a_pass(model) >= 3


def own_head(folder):
    checkpoint = read_checkpoint(folder)
    return reader.own_mtp(checkpoint)(read_graph(checkpoint))


def test_the_head_borrows_the_targets_tables_and_context():
    checkpoint = read_checkpoint(mtp.saved(DENSE))
    target = replace(read_graph(checkpoint), context_length=77)
    graph = reader.own_mtp(checkpoint)(target).graph
    assert graph.embedding is target.embedding
    assert graph.output_layer is target.output_layer
    assert (graph.target, graph.context_length) == (target, 77)


def test_dedicated_tables_are_used_in_place_of_the_targets(tmp_path):
    own = {"mtp.embed_tokens.weight": np.full((259, 78), 2.0), "mtp.lm_head.weight": np.full((259, 78), 3.0)}
    own = {name: each.astype(np.float32) for name, each in own.items()}
    mtp.inside(DENSE, tmp_path, lambda tensors: tensors.update(own), mtp_use_dedicated_embeddings=True)
    metadata, tensors = mtp.translated(DENSE, tmp_path / "converted")
    tensors |= dict(
        zip(
            ("blk.3.nextn.embed_tokens.weight", "blk.3.nextn.shared_head_head.weight"),
            own.values(),
            strict=True,
        )
    )
    converted = read_gguf(gguf_files.write(tmp_path / "model.gguf", metadata, tensors))
    for head in own_head(tmp_path), converted.head(converted.graph):
        assert (floats(head.graph.embedding).mean(), floats(head.graph.output_layer).mean()) == (2, 3)


def test_a_prompts_row_takes_only_fc_and_the_keys_and_values():
    assert own_head(mtp.saved(SPARSE)).graph.prompt_multiply_adds == 78 * (2 * 78 + 2 * 2 * 24)


def expected_shapes(config):
    reader.mtp(config, tensors := Tensors(None), build_graph(config, Tensors(None)))
    return tensors.taken


@pytest.mark.parametrize(
    ("width", "dtype", "kept"), [(256, "Q4_1", "Q4_1"), (48, "Q8_0", "F32"), (48, "BF16", "BF16")]
)
def test_fc_is_cut_in_two_with_no_change_to_its_values(width, dtype, kept):
    config, kind = families.ALL[DENSE] | {"hidden_size": width}, gguf.GGMLQuantizationType[dtype]
    shapes = expected_shapes(config)
    tensors = {name: constant(np.zeros(shape, np.float32)) for name, shape in shapes.items()}
    data = gguf.quantize(np.random.default_rng(0).normal(size=shapes[FC]).astype(np.float32), kind)
    tensors[FC] = Derived(shapes[FC], data.nbytes, lambda: data.view("u2" if kept == "BF16" else "u1"), dtype)
    halves = reader.mtp(config, Tensors(tensors), build_graph(config, Tensors(None))).graph.matrices[:2]
    assert [(each.dtype, each.nbytes) for each in halves] == [(kept, each.read().nbytes) for each in halves]
    np.testing.assert_array_equal(np.hstack([floats(each) for each in halves]), gguf.dequantize(data, kind))


@pytest.mark.parametrize("name", [DENSE, SPARSE, MULTIMODAL])
def test_a_config_alone_gives_the_heads_tensors(name):
    tensors = mtp.published(mtp.random_layer(name))
    mtp.one_by_one(tensors)
    expected = expected_shapes(read_checkpoint(mtp.saved(name)).config)
    assert expected == {key: each.shape for key, each in tensors.items()}


def test_a_checkpoint_that_declares_a_head_and_has_no_tensor_of_it_has_none(tmp_path):
    families.edited(DENSE, tmp_path, config=read_checkpoint(mtp.saved(DENSE)).config)
    assert reader.own_mtp(read_checkpoint(tmp_path)) is None
    metadata, tensors = mtp.translated(DENSE, tmp_path)
    trunk = {name: each for name, each in tensors.items() if not name.startswith("blk.3.")}
    assert read_gguf(gguf_files.write(tmp_path / "model.gguf", metadata, trunk)).head is None


@pytest.mark.parametrize(
    ("edit", "fields", "named"),
    [
        (lambda tensors: tensors.pop("mtp.norm.weight"), {}, "lack mtp.norm.weight"),
        (lambda tensors: tensors.pop("mtp.layers.0.mlp.up_proj.weight"), {}, "lack mtp.layers.0.mlp.up_proj"),
        (lambda tensors: tensors.update({FC: tensors[FC][:7]}), {}, "mtp.fc.weight has the shape"),
        (lambda tensors: tensors.update({"mtp.fc.bias": tensors[FC][0]}), {}, "no use for 'mtp.fc.bias'"),
        (len, {"mtp_use_dedicated_embeddings": True}, "lack mtp.embed_tokens.weight"),
        (len, {"mtp_num_hidden_layers": 2}, "sets mtp_num_hidden_layers to 2"),
    ],
)
def test_a_bad_head_is_named_and_does_not_stop_its_target(edit, fields, named, tmp_path):
    mtp.inside(DENSE, tmp_path, edit, **fields)
    with pytest.raises(ForerunError, match=named):
        own_head(tmp_path)
    with forerun.load(tmp_path, draft="lookup", threads=1) as model:
        assert len(model.generate([5, 6], max_tokens=2).token_ids) == 2


@pytest.mark.parametrize(
    ("fc", "named"), [(None, "lack mtp.fc.weight"), ((np.ones((78, 156), np.int8), "I8"), "weights in I8")]
)
def test_a_bad_head_in_a_gguf_file_is_named_and_does_not_stop_its_target(fc, named, tmp_path):
    metadata, tensors = mtp.translated(DENSE, tmp_path)
    tensors["blk.3.nextn.eh_proj.weight"] = fc
    tensors = {name: each for name, each in tensors.items() if each is not None}
    read = read_gguf(gguf_files.write(tmp_path / "model.gguf", metadata, tensors))
    with pytest.raises(ForerunError, match=named):
        read.head(read.graph)


def test_zeros_in_place_of_a_gguf_files_head_do_not_stop_its_target(tmp_path):
    metadata, tensors = mtp.translated(DENSE, tmp_path)
    tensors |= {name: 0 * tensors.pop(name) for name in list(tensors) if name.startswith("blk.3.")}
    path = gguf_files.write(tmp_path / "model.gguf", metadata, tensors)
    with forerun.load(path, draft="lookup", threads=1) as model:
        assert len(model.generate([5, 6], max_tokens=2).token_ids) == 2


@pytest.mark.parametrize(
    ("target", "named"),
    [
        (families.ALL[DENSE] | {"hidden_size": 80}, "hidden_size is 78 in config.json, but 80"),
        (families.ALL[DENSE] | {"vocab_size": 300}, "vocab_size is 259 in config.json, but 300"),
        (families.ALL[SPARSE], "model_type is qwen3_5_text in config.json, but qwen3_5_moe_text"),
        (families.ALL["qwen3"], "model_type is qwen3_5_text in config.json, but qwen3 "),
    ],
)
@pytest.mark.parametrize("layout", ["qwen", "speculators", "mlx"])
def test_a_head_for_another_target_is_refused_with_both_values(target, named, layout, tmp_path):
    head = read_checkpoint(mtp.alone(DENSE, tmp_path, layout))
    with pytest.raises(ForerunError, match=f"for another target: {named}"):
        reader.mtp(head.config, Tensors(head.tensors), build_graph(target, Tensors(None)))


@pytest.mark.parametrize(
    ("layout", "fields", "named"),
    [
        ("mlx", {"quantization": {"bits": 4}}, "sets quantization to"),
        ("qwen", {"quantization_config": {"quant_method": "awq"}}, "sets quantization_config.quant_method"),
        ("qwen", {"attn_output_gate": False}, "sets attn_output_gate to false"),
        ("speculators", {"num_nextn_predict_layers": 3}, "sets num_nextn_predict_layers to 3"),
        ("speculators", {"transformer_layer_config": {"model_type": "qwen3_next"}}, 'to "qwen3_next"'),
    ],
)
def test_an_unsupported_field_is_named_from_the_config_alone(layout, fields, named, tmp_path):
    config = json.loads((mtp.alone(DENSE, tmp_path, layout) / "config.json").read_text()) | fields
    with pytest.raises(ForerunError, match=named):
        reader.mtp(config, Tensors(None), build_graph(families.ALL[DENSE], Tensors(None)))


def test_a_head_that_is_stored_alone_may_have_copies_of_the_targets_tensors(tmp_path):
    file, whole = mtp.alone(DENSE, tmp_path) / "model.safetensors", read_checkpoint(mtp.saved(DENSE))
    copies = ("model.embed_tokens.weight", "model.norm.weight", "lm_head.weight")
    save_file(load_file(file) | {name: whole.tensors[name].read() for name in copies}, file)
    head, target = read_checkpoint(tmp_path), read_graph(whole)
    assert reader.only_mtp(head.tensors)
    assert not reader.only_mtp(whole.tensors)
    assert reader.mtp(head.config, Tensors(head.tensors), target).graph.embedding is target.embedding
