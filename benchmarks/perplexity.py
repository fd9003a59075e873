"""Whether Forerun reads a GGUF file as llama.cpp does: the same token ids, and the same perplexity.

    python benchmarks/perplexity.py --text FILE Q8_0 Q4_K_M

llama.cpp's own converter and quantizer make the files. The exit status is 1 if the ids differ, or a
perplexity by more than 1%.
"""

import argparse
import json
import math
import re
import sys
from pathlib import Path

from llama_cpp_peer import LlamaCpp

import forerun
from forerun.cli.flags import DEFAULT_MODEL

CHUNK = 512


def perplexity(model: forerun.Model, tokens: list[int], chunks: int) -> float:
    """As llama.cpp defines it: of each chunk's second half, which starts with BOS if texts do."""
    opening, logprobs = model.tokenize("a", raw=True)[:-1], []
    for start in range(0, chunks * CHUNK, CHUNK):
        chunk = opening + tokens[start + len(opening) : start + CHUNK]
        logprobs += [each.logprob for each in model.score(chunk[: CHUNK // 2 + 1], chunk[CHUNK // 2 + 1 :])]
    return math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="+")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--chunks", type=int, default=4, help=f"of {CHUNK} tokens")
    parser.add_argument("--folder", type=Path, default=Path("build/peers"))
    arguments = parser.parse_args()
    llama, agree = LlamaCpp(arguments.folder), True
    text = arguments.text.read_text(encoding="utf-8")
    for kind in arguments.types:
        file = llama.gguf(arguments.model, kind)
        shared = "-m", file, "-f", arguments.text, "--no-escape"
        tokens = json.loads(
            re.search(r"^\[[\d, ]+\]$", llama.output("llama-tokenize", *shared, "--ids"), re.M)[0]
        )
        report = llama.output(
            "llama-perplexity", *shared, "-c", CHUNK, "-b", CHUNK, "--chunks", arguments.chunks
        )
        theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", report)[1])
        with forerun.load(file, draft="lookup") as model:
            same, ours = model.tokenize(text, raw=True) == tokens, perplexity(model, tokens, arguments.chunks)
        agree &= same and abs(ours / theirs - 1) <= 0.01
        ids = f"{len(tokens)} ids {'equal' if same else 'DIFFER'}"
        print(
            f"{kind}: {ids}; perplexity {ours:.4f} against {theirs:.4f} ({ours / theirs - 1:+.2%})",
            flush=True,
        )
    sys.exit(not agree)


if __name__ == "__main__":
    main()
