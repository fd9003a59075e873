"""Estimates pass@k on a few sums: the chance that at least one of k samples has the right answer.

Usage: python examples/pass_at_k.py [MODEL]
"""

import math
import re
import sys

import forerun

SUMS = [(3, 4), (17, 26), (148, 275), (3917, 4586)]
SAMPLES = 8


def pass_at(k: int, right: int) -> float:
    """One minus the chance that k of the samples, drawn without replacement, are all wrong."""
    return 1 - math.comb(SAMPLES - right, k) / math.comb(SAMPLES, k)


with forerun.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    prompts = [f"1 + 1 = 2\n12 + 30 = 42\n{a} + {b} =" for a, b in SUMS]
    replies = model.generate_many(
        prompts, n=SAMPLES, temperature=0.8, seed=0, max_tokens=6, stop="\n", raw=True, progress=True
    )

counts = []
for index, (a, b) in enumerate(SUMS):
    samples = replies[index * SAMPLES : (index + 1) * SAMPLES]  # each prompt's samples lie in a row
    answers = [next(iter(re.findall(r"\d+", reply.text)), "?") for reply in samples]
    counts.append(answers.count(str(a + b)))
    print(f"{a} + {b}: {' '.join(answers)} ({counts[-1]} right)")

for k in (1, 4, SAMPLES):
    print(f"pass@{k}: {sum(pass_at(k, right) for right in counts) / len(counts):.3f}")
