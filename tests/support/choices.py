"""The manual's rule for `choices`, worked out from `score` alone."""

import math


def scores(model, prompt, choices, **keywords):
    """Each choice's score, with the tokens of its better spelling."""

    def scored(continuation):
        records = model.score(prompt, continuation, **keywords)
        return tuple(each.token_id for each in records), sum(each.logprob for each in records)

    spelled = [(each, *scored(text)) for each in choices for text in (each, f" {each}")]
    best = {}
    for choice, path, score in spelled:
        longer = {other[: len(path) + 1] for _, other, _ in spelled if other[: len(path)] == path} - {path}
        score += math.log1p(-sum(math.exp(scored(each)[1] - score) for each in longer))
        best[choice] = max(best.get(choice, (-math.inf,)), (score, list(path)))
    return best


def winner(model, prompt, choices, **keywords):
    """Its text and its tokens."""
    found = scores(model, prompt, choices, **keywords)
    return (choice := max(found, key=found.get)), found[choice][1]
