"""Every instruction set, on every machine, gives the recorded tokens and log-probabilities.

A deliberate change of the contract changes the digests. `python tests/engines/test_same_bits.py`, with
`tests` on the path, then writes them anew. A failure on only one kind of CPU is a fault.
"""

import hashlib
import json
import math
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import encoder_decoders, families, fp8, tiny
from support.blocks import block_size, scales, set_scales
from support.table import finish, request

import forerun
from forerun.decoding.engine import EncoderInput
from forerun.decoding.loop import Loop
from forerun.decoding.sampling import log_softmax
from forerun.engines.cpu.encoder_decoder import EncoderDecoder
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.machine import start_machine
from forerun.models.checkpoint import Checkpoint
from forerun.models.derived import Derived, constant
from forerun.models.families import expected_tensors, read_graph
from forerun.models.graph import BLOCK_TYPES

RECORD = Path(__file__).with_name("digests.json")
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDE = tiny.CONFIG | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 1}
WIDE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
# Each has a config, the type of its matrices, and the bits that they are rounded to.
CASES = {
    **{name: (config, "BF16", None) for name, config in families.TEXT_ONLY.items()},
    **{dtype: (WIDE, dtype, None) for dtype in ("F32", "F16", "BF16", *BLOCK_TYPES)},
    **{f"rounded to {bits} bits": (tiny.CONFIG, "BF16", bits) for bits in (8, 5, 4)},
    **{name: (config, "BF16", None) for name, config in encoder_decoders.FORMS.items()},
    "FP8": (WIDE | {"intermediate_size": 421}, "FP8", None),
    "FP8 rounded to 4 bits": (tiny.CONFIG, "FP8", 4),
    "t5 in F32": (encoder_decoders.FORMS["t5"], "F32", None),
    "flan rounded to 8 bits": (encoder_decoders.FORMS["flan"], "F32", 8),
    "bart rounded to 4 bits": (encoder_decoders.FORMS["bart"], "F32", 4),
}
SAMPLED = {"temperature": 1.3, "top_p": 0.97, "min_p": 0.001, "typical_p": 0.99, "repetition_penalty": 1.1}


def noise(name, count, dtype):
    """From a hash, since the random floats of NumPy and of torch depend on the CPU."""
    return np.frombuffer(
        bytearray(hashlib.shake_128(name.encode()).digest(count * np.dtype(dtype).itemsize)), dtype
    )


def tensor(name, shape, dtype):
    if len(shape) > 1 and dtype in BLOCK_TYPES:
        weights, size = block_size(dtype)
        blocks = noise(name, math.prod(shape) // weights * size, np.uint8).reshape(-1, size)
        if dtype == "MXFP4":
            blocks[:, 0] = blocks[:, 0] % 4 + 119
        else:
            bits = scales(blocks, dtype).view(np.uint16) & 0x83FF | (0x0400 if weights > 32 else 0x1400)
            set_scales(blocks, dtype, bits.view(np.float16))
        return Derived(shape, blocks.nbytes, lambda: blocks.reshape(shape[0], -1), dtype)
    if len(shape) > 1 and dtype == "FP8":
        codes = noise(name, math.prod(shape), np.uint8).reshape(shape)
        factors = noise(name, shape[0] * -(-shape[1] // 128), "<u2").reshape(shape[0], -1) / 2**26
        return fp8.weight(codes - (codes % 128 == 127), factors)
    values = noise(name, math.prod(shape), "<i4").reshape(shape) / 2**31
    if len(shape) == 1:
        return constant((1 + values / 2).astype(np.float32))
    values = (values * 2 / math.sqrt(shape[-1])).astype(np.float32)
    stored = {
        "F32": values,
        "F16": values.astype(np.float16),
        "BF16": values.astype(ml_dtypes.bfloat16).view(np.uint16),
    }
    return constant(stored[dtype])


def digest(*parts):
    return hashlib.sha256(b"".join(np.asarray(part, "<f8").tobytes() for part in parts)).hexdigest()[:16]


def tiny_digest(case):
    config, dtype, bits = CASES[case]
    tensors = {name: tensor(name, shape, dtype) for name, shape in expected_tensors(config).items()}
    graph = read_graph(Checkpoint(Path(), config, {}, tensors))
    engine = (EncoderDecoder if graph.encoder else CpuEngine)(graph, start_machine(2), bits)
    # The second reply crosses the edge of a page of the KV cache.
    prompt = [token % graph.vocab_size for token in noise("prompt", 122, np.uint8).tolist()]
    runs = []
    for each in (request(engine, prompt[:9], 6), request(engine, prompt, 12, seed=1, **SAMPLED)):
        given = graph.encoder and EncoderInput(2 * tuple(each.prompt))
        runs += finish(Loop(engine), replace(each, encoder_input=given))
    rows = [log_softmax(np.frombuffer(row, np.float32)) for run in runs for row in run.logits]
    return digest(*(run.tokens for run in runs), *rows)


def real_digest():
    with forerun.load(REAL, draft="lookup") as model:
        replies = [
            model.generate(
                "The sky is blue because", raw=True, max_tokens=8, seed=1, logprobs=True, **settings
            )
            for settings in ({"temperature": 0}, SAMPLED)
        ]
    return digest([[(each.token_id, each.logprob) for each in reply.logprobs] for reply in replies])


@pytest.mark.parametrize("case", CASES)
def test_each_family_and_format_gives_the_recorded_bits(case, isa):
    assert tiny_digest(case) == json.loads(RECORD.read_text())[case]


@pytest.mark.real
def test_a_real_model_gives_the_recorded_bits(isa):
    assert real_digest() == json.loads(RECORD.read_text())[REAL]


if __name__ == "__main__":
    found = {case: tiny_digest(case) for case in CASES} | {REAL: real_digest()}
    RECORD.write_text(json.dumps(found, indent=1) + "\n")
