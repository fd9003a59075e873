"""Labels a few reviews. Each reply is exactly one of the labels: the one that the model scores highest.

Usage: python examples/classify.py [MODEL]
"""

import sys

import forerun

LABELS = ["positive", "negative"]
REVIEWS = [
    "The soup was wonderful, and so was the service.",
    "The kettle broke after two days, and nobody answered my letters.",
    "I loved every page of this book.",
    "A dull film, and far too long.",
]

with forerun.load(sys.argv[1] if len(sys.argv) > 1 else "google/flan-t5-small") as model:
    # The model does not see the choices, so the prompt names them.
    prompts = [f"Review: {review}\nIs this review {' or '.join(LABELS)}?" for review in REVIEWS]
    replies = model.generate_many(prompts, choices=LABELS, temperature=0)

for review, reply in zip(REVIEWS, replies, strict=True):
    print(f"{reply.text}: {review}")
