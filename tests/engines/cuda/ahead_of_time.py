"""Compiles every launch of some published shapes for a card that need not be there. Each prints a line.

    python ahead_of_time.py CAPABILITY BF16|F16 SHAPE...

It has a process of its own, because Triton chooses between compiler and interpreter as it is imported.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from forerun.engines.cuda import matrices
from forerun.engines.cuda.device import Device
from forerun.engines.cuda.launch import PADDED_ROWS
from forerun.engines.cuda.lowering import Program
from forerun.models.checkpoint import Checkpoint
from forerun.models.derived import filled
from forerun.models.families import expected_tensors, read_graph

_NAMES = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
_GEMMA4 = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 256}


def _config(kind, *sizes, **fields):
    return {"model_type": kind, "num_hidden_layers": 1, **dict(zip(_NAMES, sizes, strict=True)), **fields}


SHAPES = {
    "llama-3.1-8b": _config("llama", 128_256, 4096, 14_336, 32, 8),
    "qwen2.5-0.5b": _config("qwen2", 151_936, 896, 4864, 14, 2),
    "smollm2-1.7b": _config("llama", 49_152, 2048, 8192, 32, 32),
    "gemma4-e2b": _config("gemma4_text", 262_144, 1536, 6144, 8, 1, final_logit_softcapping=30, **_GEMMA4),
    "gemma4-31b": _config(
        "gemma4_unified_text", 262_144, 5376, 21_504, 32, 16,
        attention_k_eq_v=True, num_global_key_value_heads=4, **_GEMMA4,
    ),
    "gpt2": {"model_type": "gpt2", "vocab_size": 50_257, "n_embd": 768, "n_layer": 1, "n_head": 12},
    "awkward": _config("qwen3", 259, 78, 301, 6, 2, head_dim=18),
}  # fmt: skip


def _program(config, dtype):
    tensors = {
        name: replace(filled(shape[0]), shape=shape, dtype=dtype if len(shape) > 1 else "F32")
        for name, shape in expected_tensors(config).items()
    }
    graph = read_graph(Checkpoint(Path(), config, {}, tensors))
    return Program(graph, Device(torch.device("meta"), "no card"), lambda done: None, ranks=True)


def _stack_bytes(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.findall(r"STACK:(\d+)", usage)[0])


def main(capability, dtype, *shapes):
    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)
    matrices._upload = lambda weight, tiles, rows: None
    for shape in shapes or SHAPES:
        for launch in _program(SHAPES[shape], dtype).launches:
            compiled = [
                launch.kernel.warmup(*launch.arguments, grid=launch.grid(rows), **launch.options)
                for rows in PADDED_ROWS
            ]
            ptx = compiled[0].asm["ptx"]
            report = {
                "shape": shape,
                "kernel": compiled[0].name,
                "variants": len({each.hash for each in compiled}),
                "shared": compiled[0].metadata.shared,
                "stack": _stack_bytes(compiled[0].asm["cubin"]),
                "products": sorted(set(re.findall(r"\b(\w*mma)\.\S+\.f32\.(b?f16)", ptx))),
                "atomics": sorted(set(re.findall(r"\b(?:atom|red)\.\S+\.(\w+) ", ptx))),
                "prefetches": "cp.async.cg" in ptx,
            }
            print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
