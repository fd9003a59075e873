"""Checkpoints in FP8, as each tool saves them, beside copies that hold the dequantized weights in fp32."""

import json
import re
import shutil
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from forerun.models.derived import Derived
from forerun.models.fp8_blocks import as_blocks

E4M3, LARGEST = ml_dtypes.float8_e4m3fn, 448
WHOLE = 2**30  # a block's size along an axis that has one scale
# What the makers leave as it is: tables, routers and convolutions.
_KEPT = re.compile(r"embed|shared\.|lm_head|conv|router|\.gate\.|_gate\.|relative_attention|bias$")


@dataclass(frozen=True)
class Form:
    config: dict
    block: tuple[int, int]
    suffix: str = "_scale"
    scale_type: type = np.float32
    axes: int | None = None  # of a matrix's scales, if they lack their last ones
    powers: bool = False  # the scales are powers of two
    beside: dict = field(default_factory=dict)  # other tensors of each quantized module


def _compressed(strategy, form="float-quantized", block=None, **fields):
    common = {"num_bits": 8, "type": "float", "symmetric": True, "group_size": None, "actorder": None}
    weights = common | {
        "strategy": strategy,
        "block_structure": block,
        "dynamic": False,
        "observer": "minmax",
    }
    inputs = common | {"strategy": "token", "dynamic": True}
    group = {
        "targets": ["Linear"],
        "weights": weights,
        "input_activations": inputs,
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group},
        "ignore": ["lm_head"], "kv_cache_scheme": None, "quantization_status": "compressed",
        "global_compression_ratio": 1.2,
    } | fields  # fmt: skip


_ONE = np.array(3, np.float32)
QWEN = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
_QWEN3_5 = {"weight_per_tensor": False, "act_per_tensor": False, "modules_to_not_convert": ["lm_head"]}
_UE8M0 = QWEN | {"scale_fmt": "ue8m0"}
_NEWER = {"sparsity_config": {}, "transform_config": {}, "version": "0.13.0"}
FORMS = {
    "qwen3": Form(QWEN, (128, 128), "_scale_inv"),
    "qwen3.5": Form(QWEN | _QWEN3_5, (128, 128), "_scale_inv", ml_dtypes.bfloat16),
    "low blocks": Form(QWEN | {"weight_block_size": [5, 256]}, (5, 256), "_scale_inv"),
    "ue8m0 in floats": Form(_UE8M0, (128, 128), "_scale_inv", powers=True),
    "ue8m0": Form(_UE8M0, (128, 128), "_scale_inv", ml_dtypes.float8_e8m0fnu, powers=True),
    "ministral3": Form(
        _STATIC | {"weight_block_size": None, "dequantize": False},
        (WHOLE, WHOLE), "_scale_inv", ml_dtypes.bfloat16, 0, beside={"activation_scale": _ONE},
    ),
    "autofp8": Form(
        _STATIC | {"ignored_layers": ["lm_head"], "kv_cache_scheme": "static"},
        (WHOLE, WHOLE), axes=0, beside={"input_scale": _ONE, "kv_scale": _ONE},
    ),
    "channels": Form(_compressed("channel", **_NEWER), (1, WHOLE), scale_type=ml_dtypes.bfloat16),
    "tensors": Form(
        _compressed("tensor", "naive-quantized", quantization_status="frozen"), (WHOLE, WHOLE),
        scale_type=np.float16, axes=1,
        beside={"input_scale": _ONE, "k_scale": _ONE, "weight_zero_point": np.zeros(1, E4M3)},
    ),
    "blocks": Form(_compressed("block", block=[128, 128], **_NEWER), (128, 128)),
    "fbgemm": Form({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, (1, WHOLE)),
    "modelopt": Form(
        {"quant_method": "modelopt", "quant_algo": "FP8", "producer": {"name": "modelopt"}, "ignore": []},
        (WHOLE, WHOLE), axes=0, beside={"input_scale": _ONE, "v_scale": _ONE},
    ),
    "modelopt by channel": Form(
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (1, WHOLE), axes=1
    ),
}  # fmt: skip


def quantized(values, form):
    """The codes, the scales and what they stand for. No two scales are alike, so that a mix-up shows."""
    values = peaks = values.astype(np.float32)
    for axis, size in zip((-2, -1), form.block, strict=True):
        peaks = np.maximum.reduceat(np.abs(peaks), range(0, values.shape[axis], size), axis)
    scales = peaks / LARGEST * np.random.default_rng(values.shape).uniform(1.01, 4, peaks.shape)
    scales = spread = (2 ** np.ceil(np.log2(scales)) if form.powers else scales).astype(form.scale_type)
    for axis, size in zip((-2, -1), form.block, strict=True):
        spread = spread.astype(np.float32).take(np.arange(values.shape[axis]) // size, axis)
    codes = (values / spread).astype(E4M3)
    if form.axes is not None:
        scales = scales.reshape(scales.shape[: values.ndim - 2 + form.axes])
    return codes, scales, codes.astype(np.float32) * spread


def save(source, folder, form="qwen3", edit=lambda tensors: None, kept=_KEPT):
    """Gives the FP8 checkpoint and the dequantized one. `edit` may change the former's tensors."""
    form, stored, plain = FORMS[form], {}, {}
    for name, values in load_file(source / "model.safetensors").items():
        stored[name] = plain[name] = values
        if values.ndim > 1 and not (kept.search(name) or re.search("vis(ion|ual)|projector", name)):
            stored[name], stored[name + form.suffix], plain[name] = quantized(values, form)
            stored |= {f"{name.removesuffix('.weight')}.{key}": each for key, each in form.beside.items()}
    edit(stored)
    folders = folder / "fp8", folder / "dequantized"
    for own, tensors in zip(folders, (stored, plain), strict=True):
        shutil.copytree(source, own, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(tensors, own / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": form.config}
    (folders[0] / "config.json").write_text(json.dumps(config))
    return folders


def weight(codes, scales):
    """Of [output, input] and [output, block]."""
    blocks = as_blocks(codes.view(np.uint8), scales.astype(np.float32))
    return Derived(codes.shape, blocks.nbytes, lambda: blocks, "FP8")
