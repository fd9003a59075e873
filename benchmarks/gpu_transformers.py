"""The part of gpu.py that times transformers, which on a GPU compiles itself for a static cache."""

import statistics
import sys
import time

import torch
import transformers
from gpu_sizes import SIZES, Size


def main(size: Size) -> None:
    place = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = transformers.AutoConfig.for_model(**size.target, eos_token_id=None)
    with place:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.tensor([size.prompt], device=place)

    def seconds(new_tokens: int) -> float:
        started = time.perf_counter()
        ids = model.generate(
            prompt, max_new_tokens=new_tokens, do_sample=False, cache_implementation="static"
        )
        assert len(ids[0].tolist()) == len(size.prompt) + new_tokens
        return time.perf_counter() - started

    # The first call compiles, and the second records the CUDA graphs.
    print(f"transformers {transformers.__version__} on {place}, warm after {seconds(size.new_tokens):.0f} s")
    seconds(size.new_tokens)
    whole = statistics.median(seconds(size.new_tokens) for _ in range(size.repeats))
    first = statistics.median(seconds(1) for _ in range(size.repeats))
    print(f"Plain decoding: {(size.new_tokens - 1) / (whole - first):.1f} tokens/s")


if __name__ == "__main__":
    main(SIZES[sys.argv[1]])
