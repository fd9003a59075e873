"""NaN and infinite weights that the arithmetic would hide."""

import re

import gguf
import numpy as np
import pytest
from support import encoder_decoders, families, gguf_files, tiny

import forerun
from forerun import ForerunError
from forerun.loading import drafters
from forerun.models.checkpoint import read_checkpoint
from forerun.models.derived import Derived, constant
from forerun.models.finite import require_finite
from forerun.models.graph import BLOCK_TYPES

SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_attention_heads": 4}
MLP = "model.layers.1.mlp.up_proj.weight"


def spoil(name, value):
    return lambda tensors: tensors[name].reshape(-1)[:1].fill(value)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("name", [MLP, "lm_head.weight", "model.embed_tokens.weight"])
def test_rounding_hides_no_damage(tmp_path, name, quantize, value):
    with pytest.raises(ForerunError, match="damaged"):
        forerun.load(tiny.save(tmp_path, edit=spoil(name, value)), quantize=quantize, threads=1)


@pytest.mark.parametrize("dtype", ["F16", "Q8_0"])
def test_nor_does_the_rounding_of_a_gguf_file(tmp_path, dtype):
    edit = spoil("blk.0.ffn_up.weight", np.nan)
    with np.errstate(invalid="ignore"):
        path = gguf_files.save(tmp_path / "model.gguf", tiny.save(tmp_path, **SIZES), dtype, edit=edit)
    with pytest.raises(ForerunError, match="damaged"):
        forerun.load(path, quantize="int4", threads=1)


@pytest.mark.parametrize("engine", ["cpu", "transformers"])
@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("gemma3", "model.norm.weight", np.inf),
        ("gemma3", "model.embed_tokens.weight", np.inf),
        ("gemma4 moe", "model.layers.0.router.proj.weight", np.nan),
        ("lfm2 moe", "model.layers.1.feed_forward.gate.weight", np.inf),
        ("qwen3.5", "model.layers.0.linear_attn.A_log", -np.inf),
        ("qwen3.5", "model.layers.0.linear_attn.dt_bias", np.inf),
        ("qwen3.5", "model.layers.0.linear_attn.in_proj_b.weight", np.inf),
        ("qwen3.5 moe", "model.layers.0.mlp.shared_expert_gate.weight", -np.inf),
    ],
)
def test_nor_does_a_cap_a_gate_or_a_router(tmp_path, family, name, value, engine):
    with pytest.raises(ForerunError, match="damaged"):
        forerun.load(families.edited(family, tmp_path, spoil(name, value)), engine=engine, threads=1)


@pytest.mark.parametrize(
    ("form", "value", "quantize"), [("t5", -np.inf, None), ("flan", np.nan, "int8"), ("bart", np.inf, None)]
)
def test_damage_anywhere_in_an_encoder_or_its_cross_attention_is_found(tmp_path, form, value, quantize):
    tensors = read_checkpoint(encoder_decoders.saved(form)).tensors
    names = [name for name in tensors if re.search(r"encoder\.(?!\w+\.[12])|\.0\..*(EncDec|encoder)", name)]
    assert len(names) > 10
    for name in names:
        encoder_decoders.edited(form, tmp_path, lambda found, name=name: found[name][..., 0].fill(value))
        with (
            pytest.raises(ForerunError, match="damaged"),
            forerun.load(tmp_path, quantize=quantize, draft="lookup", threads=1) as model,
        ):
            model.generate([5, 6, 7], max_tokens=1)


@pytest.mark.parametrize("fields", [{}, {"hidden_act": "mish"}], ids=["cpu", "transformers"])
def test_a_damaged_drafter_is_refused_or_if_nobody_asked_for_it_dropped(
    tmp_path, target, monkeypatch, fields
):
    drafter = tiny.save(tmp_path, edit=spoil(MLP, np.nan), **SIZES, **fields)
    with pytest.raises(ForerunError, match=f"{drafter.name}.* damaged"):
        forerun.load(target, draft=drafter, threads=1)
    monkeypatch.setattr(drafters, "sibling", lambda config: str(drafter))
    with pytest.warns(UserWarning, match="damaged"):
        assert forerun.load(target, threads=1)._frontend.pair.draft.engine is None


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_largest_numbers_are_finite_and_a_late_chunk_counts(dtype):
    values = np.full(2**22 + 3, np.finfo(dtype).max, dtype)
    values[::2] *= -1
    require_finite([constant(values)], 2)
    values[-1] = -np.nan
    with pytest.raises(ForerunError, match="damaged"):
        require_finite([constant(values)], 2)


@pytest.mark.parametrize("dtype", [dtype for dtype in BLOCK_TYPES if dtype != "MXFP4"])
def test_a_block_is_damaged_exactly_if_its_values_are(dtype):
    kind = gguf.GGMLQuantizationType[dtype]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    for place in range(size // 2):
        block = np.ones((1, size), np.uint8)
        block[0, 2 * place : 2 * place + (4 if dtype == "IQ1_M" else 2)] = (
            255  # its exponent lies in two pairs
        )
        try:
            require_finite([Derived((1, weights), size, block.copy, dtype)], 1)
            sound = True
        except ForerunError:
            sound = False
        assert sound == np.isfinite(gguf.dequantize(block, kind)).all()
