"""Plain decoding at a long context, beside llama.cpp, on some random layers of SmolLM3-3B's shape.

    pip install ".[server]" httpx ml_dtypes torch transformers sentencepiece cmake
    python benchmarks/long_context.py FOLDER

The folder gets llama.cpp and the checkpoint. Each server prefills the prompt once, and then they take
turns to decode from their caches. llama.cpp runs with flash attention and without. Random weights cost
what real ones do.
"""

import argparse
import shutil
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
from llama_cpp_peer import LlamaCpp
from own_server import own_server
from shapes import save

from forerun.engines.cpu.host import cpu_name, usable_cores
from forerun.models.families import expected_tensors
from forerun.models.hub import locate

# llama.cpp's converter takes only tokenizers that it knows.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 49_152, "hidden_size": 2048,
    "intermediate_size": 11_008, "num_attention_heads": 16, "num_key_value_heads": 4, "rms_norm_eps": 1e-6,
    "max_position_embeddings": 65_536, "rope_theta": 5_000_000, "tie_word_embeddings": True,
}  # fmt: skip
NEW_TOKENS, REPEATS = 48, 5


def seconds(url: str, prompt: list[int], tokens: int) -> float:
    body = {
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "cache_prompt": True,
    }
    started = time.perf_counter()
    answer = httpx.post(f"{url}/completions", json=body, timeout=None, trust_env=False).raise_for_status()
    assert answer.json()["usage"]["completion_tokens"] == tokens
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--context", type=int, default=16_000)
    parser.add_argument("--layers", type=int, default=3, help="SmolLM3 has 36")
    arguments = parser.parse_args()
    model, llama = arguments.folder / f"random-{arguments.layers}", LlamaCpp(arguments.folder)
    model.mkdir(exist_ok=True)
    config = SHAPE | {"num_hidden_layers": arguments.layers}
    save(model, config, expected_tensors(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(locate(TOKENIZER) / name, model / name)
    prompt = np.random.default_rng(0).integers(100, SHAPE["vocab_size"], arguments.context).tolist()

    with ExitStack() as stack:
        urls = {"Forerun": stack.enter_context(own_server(model, "--no-speculate"))}
        for switch in ("on", "off"):
            flags = ["-c", arguments.context + 2 * NEW_TOKENS, "-fa", switch]
            server = llama.server(llama.gguf(str(model), "BF16"), usable_cores(), flags)
            urls[f"llama.cpp, flash attention {switch}"] = stack.enter_context(server)
        prefills = {name: len(prompt) / seconds(url, prompt, 1) for name, url in urls.items()}
        # The difference leaves out the time for the request and its first token.
        turns = [
            {
                name: NEW_TOKENS / (seconds(url, prompt, 1 + NEW_TOKENS) - seconds(url, prompt, 1))
                for name, url in urls.items()
            }
            for _ in range(REPEATS)
        ]
    print(f"{arguments.layers} layers, {len(prompt):,} tokens, {usable_cores()} cores of {cpu_name()}")
    for name in urls:
        decoding = statistics.median(turn[name] for turn in turns)
        print(f"{name}: decoding {decoding:.1f} tokens/s, the prefill {prefills[name]:.0f} tokens/s")


if __name__ == "__main__":
    main()
