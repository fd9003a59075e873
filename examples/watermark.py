"""Marks a reply with a logits processor, and detects the mark from the text alone.

The scheme is that of Kirchenbauer and others, "A Watermark for Large Language Models" (2023). A secret key
and the last token pick a share of the vocabulary, the green list, whose logits get a bonus. Unmarked text
meets that list only by chance.

    python examples/watermark.py [MODEL]
"""

import math
import sys
from itertools import pairwise

import numpy as np

import forerun

KEY, GREEN_SHARE, BONUS = 20_230_124, 0.25, 3.0
THRESHOLD = 4.0  # in standard deviations, which about 1 in 30,000 unmarked texts reach


def green_list(previous, size):
    """A shorter list is the start of a longer one, so detection need not know the vocabulary's size."""
    return np.random.default_rng([KEY, previous]).random(size) < GREEN_SHARE


def watermark(ids, logits):
    return logits + BONUS * green_list(ids[-1], len(logits))


def z_score(ids):
    """How far the count of green tokens lies above chance. A repeated pair is no new evidence."""
    pairs = set(pairwise(ids))
    green = sum(green_list(previous, token + 1)[token] for previous, token in pairs)
    expected = GREEN_SHARE * len(pairs)
    return (green - expected) / math.sqrt(expected * (1 - GREEN_SHARE)) if pairs else 0.0


with forerun.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    for name, processors in {"Without the processor": [], "With it": [watermark]}.items():
        reply = model.generate(
            "Tell a story about a lighthouse.",
            logits_processors=processors,
            temperature=0.8,
            seed=0,
            min_tokens=80,
            max_tokens=120,
        )
        z = z_score(model.tokenize(reply.text, raw=True))
        print(f"{name}: z = {z:.1f}, {'marked' if z > THRESHOLD else 'not marked'}\n{reply.text}\n")
