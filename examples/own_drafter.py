"""Two drafters of one's own, tried with the default rule and with Algorithm 1 of the paper.

python examples/own_drafter.py [MODEL]
forerun analyze -m MODEL --draft examples/own_drafter.py:ngram_q --temperature 0.7
"""

import sys
from collections import Counter

import forerun

PROMPT = (
    "Monday: the shop opens at nine.\nTuesday: the shop opens at nine.\nWednesday: the shop opens at ten.\n"
)


def copy_on(ids):
    """Token ids: what followed the last token when it last occurred."""
    for place in reversed(range(len(ids) - 1)):
        if ids[place] == ids[-1]:
            return ids[place + 1 : place + 9]
    return []


def ngram_q(ids):
    """q for the next token. Each earlier token votes, and much more so the more of its context matches."""
    votes = Counter()
    for place, token in enumerate(ids):
        match = 0
        while match < min(place, 3) and ids[place - 1 - match] == ids[-1 - match]:
            match += 1
        votes[token] += 50**match
    total = votes.total()
    return {token: count / total for token, count in votes.items()}


def main(name="openai-community/gpt2"):
    settings = {"raw": True, "max_tokens": 60, "temperature": 0.7, "seed": 1}
    for drafter in (copy_on, ngram_q):
        with forerun.load(name, draft=drafter) as model:
            plain = model.generate(PROMPT, speculate=False, **settings)
            for rule in ("coupled", "rejection"):
                reply = model.generate(PROMPT, rule=rule, draft_tokens=4, **settings)
                # Algorithm 1 keeps the distribution, and only the default rule keeps the very tokens.
                same = "the same tokens as" if reply.token_ids == plain.token_ids else "other tokens than"
                stats = reply.stats
                print(
                    f"{drafter.__name__}, {rule}: {stats.accepted} of {stats.drafted} draft tokens accepted "
                    f"in {stats.target_passes} rounds; {same} plain decoding"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
