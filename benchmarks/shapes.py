"""Large models' loading and passes, on random bf16 weights in the shapes of published ones.

    pip install . ml_dtypes
    python benchmarks/shapes.py FOLDER

The folder gets the checkpoints, of up to 16 GB, each for as long as it is measured. Random weights
cost what real ones do, though they tell nothing of acceptance. The floor only reads the weights that a
row reads, so it is their bytes over the memory bandwidth.
"""

import argparse
import json
import math
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from timeit import timeit

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

from forerun.cli.flags import ModelFlags
from forerun.decoding.engine import Rows, chain_parents
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.host import cpu_name
from forerun.models.families import expected_tensors
from forerun.models.weights import INDEX_FILE

SHAPES = {
    "llama-3.1-8b": {
        "model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 131_072, "rope_theta": 500_000,
        "rope_scaling": {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 8192},
    },
    "qwen3.5-4b": {
        "model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 2560, "intermediate_size": 9216,
        "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
        "max_position_embeddings": 262_144, "tie_word_embeddings": True,
    },
    "qwen3-30b-a3b, 6 of 48 layers": {
        "model_type": "qwen3_moe", "vocab_size": 151_936 // 8, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 6, "num_attention_heads": 32, "head_dim": 128, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
    },
}  # fmt: skip
SHARD_BYTES, CONTEXT, ROWS, REPEATS = 2 * 10**9, 128, (1, 2, 4, 8), 9


def save(folder: Path, config: dict, tensors: dict[str, tuple[int, ...]]) -> int:
    """Returns the weights' bytes."""
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 0.02, 10_000_019).astype(ml_dtypes.bfloat16)
    shards: dict[str, dict] = {}
    total = 0
    for name, shape in tensors.items():
        shards.setdefault(f"model-{total // SHARD_BYTES}.safetensors", {})[name] = shape
        total += 2 * math.prod(shape)

    def tensor(shape: tuple[int, ...]) -> np.ndarray:
        values = noise[rng.integers(len(noise) // 2) :] if len(shape) > 1 else np.ones(1, noise.dtype)
        return np.resize(values, shape)

    for file, shapes in shards.items():
        save_file({name: tensor(shape) for name, shape in shapes.items()}, folder / file)
    places = {name: file for file, shapes in shards.items() for name in shapes}
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    return total


def measure(folder: str, size: int) -> str:
    """In a process of its own, whose peak memory is then that of loading and of a prefill."""
    started = time.perf_counter()
    frontend = ModelFlags(folder, draft="lookup").load()
    loading, engine, rng = time.perf_counter() - started, frontend.engine, np.random.default_rng(0)
    assert isinstance(engine, CpuEngine)
    kv_cache = engine.open()

    def run(rows: int, wanted: int) -> None:
        tokens = rng.integers(engine.vocab_size, size=rows).tolist()
        engine.run([Rows(kv_cache, tokens, chain_parents(rows), wanted)])
        kv_cache.keep(range(rows))

    prefill = timeit(partial(run, CONTEXT // 2, 0), number=2)
    jobs = [engine.read_weights, *(partial(run, rows, rows) for rows in ROWS)]
    floors, *passes = np.array([[timeit(job, number=1) for job in jobs] for _ in range(REPEATS)]).T
    floor, median = statistics.median(floors), statistics.median
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    more = [f"{rows} rows {median(each / passes[0]):.2f}" for rows, each in zip(ROWS, passes, strict=True)]
    return (
        f"{size / 1e9:.2f} GB, loaded in {loading:.0f} s with a peak of {peak / size:.3f} times that; "
        f"{frontend.run_by}\n"
        f"  floor {1000 * floor:.0f} ms at {engine.read_weights() / floor / 1e9:.1f} GB/s, "
        f"a plain pass {median(passes[0] / floors):.2f} times that; over one row, {', '.join(more[1:])}; "
        f"prefill at {CONTEXT / prefill:.1f} tokens/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="on a disk, not in memory")
    parser.add_argument("--only", choices=SHAPES, nargs="+", default=list(SHAPES))
    arguments = parser.parse_args()
    print(cpu_name())
    for name in arguments.only:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            size = save(Path(folder), SHAPES[name], expected_tensors(SHAPES[name]))
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                print(f"{name}: {pool.submit(measure, folder, size).result()}", flush=True)


if __name__ == "__main__":
    main()
