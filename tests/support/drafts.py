"""What a draft head predicts inside the real loop, for comparing with a reference implementation."""

import math
from typing import NamedTuple

import numpy as np
from support.table import request

from forerun.decoding.loop import Loop
from forerun.decoding.sampling import Sampler, Sampling
from forerun.decoding.tree import ROOT, DraftTree
from forerun.drafting.shared_passes import SharedPasses
from forerun.loading import heads

PROMPT = np.random.default_rng(0).integers(0, 250, 150).tolist()
# Two branches, three levels deep.
PATHS = [(), (11,), (99,), (11, 42), (99, 7)]
MOMENTS = ["after a prompt", "after a partly accepted tree", "after a cache hit"]


class Prediction(NamedTuple):
    moment: str
    tokens: list[int]  # the last is the root, which the target has not run
    path: tuple[int, ...]  # the draft tokens below the root
    logprobs: np.ndarray  # of the token after those, over the target's vocabulary
    confidence: float | None


def unquantized(patch):
    """Heads that are loaded from now on keep their stored weights."""
    patch.setattr(heads, "HEAD_BITS", None)


def predictions(model):
    """For each of the `MOMENTS`, at each of the `PATHS` that the head reaches."""
    probe, found = model._frontend.probe, []
    loop, engine = Loop(probe.engine, prefill_chunk=50), probe.engine
    truth = model.generate(PROMPT, max_tokens=8, temperature=0, speculate=False, ignore_eos=True).token_ids

    def start(prompt, drafts):
        made = request(engine, prompt, 8)
        made.draft = drafts
        sequence = loop.add(made)
        while not sequence.stats.new_tokens:
            loop.step()
        return sequence

    def partly_right(tokens, depth):
        """The accepted rows lie between rejected ones."""
        right = truth[len(tokens) - len(PROMPT) :][:3]
        tree = DraftTree(tokens[-1], [(right[0] + 1) % 250, 5])
        tree.grow([*right[:2], (right[2] + 1) % 250])
        return tree

    sequence = start(PROMPT, partly_right)
    found += _ask(probe.drafter.model, sequence, MOMENTS[0])
    loop.step()
    assert (sequence.stats.accepted, sequence.stats.drafted) == (2, 5)
    found += _ask(probe.drafter.model, sequence, MOMENTS[1])
    sequence.request.cancelled = True
    loop.step()

    # A recurrent or windowed target reuses a KV cache only near its end. Any other is cut short.
    shared = len(sequence.tokens) - 1 if engine.traits.forgets else 140
    later = start([*sequence.tokens[:shared], 3, 1, 4], None)
    assert later.stats.cached_tokens == shared
    return found + _ask(probe.drafter.model, later, MOMENTS[2])


def _ask(head, sequence, moment):
    tree, greedy, found = DraftTree(sequence.tokens[-1]), sequence.request.sampler, []
    sequence.request.sampler = Sampler(Sampling(temperature=1), 0, [], greedy.vocab_size)
    round_, passes = head.begin(sequence, sequence.tokens, tree, math.inf), SharedPasses(head.engine)
    nodes = [ROOT, *map(tree.grow, PATHS[1:])]
    for depth in range(3):
        if level := round_.runnable([node for node in nodes if len(tree.paths[node]) == depth]):
            passes.start(sequence, round_.expand(level))
            passes.finish([sequence])
        if sequence.error:
            raise sequence.error
        for node in level:
            with np.errstate(divide="ignore"):
                logprobs = np.log(round_.distribution(node))
            confidence = round_.confidence(node) if hasattr(round_, "confidence") else None
            found.append(Prediction(moment, list(sequence.tokens), tree.paths[node], logprobs, confidence))
    sequence.request.sampler = greedy
    return found
