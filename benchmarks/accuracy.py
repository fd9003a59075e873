"""How far Forerun's log-probabilities are from transformers' in fp32, and what bits do to a draft model.

    pip install . torch transformers
    python benchmarks/accuracy.py --prompts spec-bench.jsonl

The gaps are over the first tokens of the file's first prompt of the task "summarization". The draft model's
accuracy is how often its first choice is the target's, over greedy replies to our own short prompts.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers
from t5_tasks import of_task

import forerun
from forerun.cli.flags import DEFAULT_MODEL
from forerun.decoding.engine import Rows, chain_parents
from forerun.loading.finding import find_model
from forerun.loading.hardware import open_hardware
from forerun.loading.progress import Progress
from forerun.models.hub import locate
from forerun.settings.load import LoadOptions
from forerun.tools.bench.prompts import BUILT_IN, read_cases

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [SMALL, DEFAULT_MODEL, "HuggingFaceTB/SmolLM3-3B", "openai-community/gpt2"]
TEXT_TOKENS, REPLY_TOKENS = 256, 96
SHORT = 500  # characters


def print_gaps(name: str, text: str) -> None:
    ids = transformers.AutoTokenizer.from_pretrained(locate(name)).encode(text)[: 1 + TEXT_TOKENS]
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(locate(name), dtype=torch.float32)
        logits = reference(torch.tensor([ids[:-1]])).logits[0]
    del reference
    expected = logits.log_softmax(-1)[range(len(logits)), ids[1:]].numpy()
    for quantize in (None, "int8", "int4"):
        with forerun.load(name, draft="lookup", quantize=quantize) as model:
            gaps = np.abs([record.logprob for record in model.score(ids[:1], ids[1:])] - expected)
        print(f"{name}, {quantize or 'as stored'}: mean {gaps.mean():.4f}, largest {gaps.max():.3f}")


def print_drafter() -> None:
    cases = read_cases(Path(__file__).with_name("fit_prompts.jsonl"))
    prompts = [case.prompt for case in cases if len(str(case.prompt)) < SHORT]
    with forerun.load(DEFAULT_MODEL, draft="lookup") as model:
        replies = model.generate_many(prompts, max_tokens=REPLY_TOKENS, temperature=0)
        texts = [(model.tokenize(p), reply.token_ids) for p, reply in zip(prompts, replies, strict=True)]
    options = LoadOptions(SMALL)
    for bits in (8, 5, 4):
        engine = find_model(options, Progress()).start(open_hardware(options), Progress(), bits).engine
        hits = []
        for prompt, reply in texts:
            ids = prompt + reply[:-1]
            [output] = engine.run([Rows(engine.open(), ids, chain_parents(len(ids)), len(reply))])
            hits.extend(output.rows.argmax(1) == reply)
        megabytes = engine.pass_bytes / 1e6
        print(f"{SMALL}, {bits} bits, {megabytes:.0f} MB: {np.mean(hits):.3f} of {len(hits):,} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--models", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    for name in arguments.models:
        print_gaps(name, of_task(arguments.prompts, "summarization")[0].prompt)
    print_drafter()


if __name__ == "__main__":
    main()
