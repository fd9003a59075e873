"""An engine whose logits come from a seeded table over the prefix, and the means to drive the loop."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np

from forerun.decoding.engine import Top, Traits
from forerun.decoding.loop import Loop
from forerun.decoding.request import DraftSettings, Request
from forerun.decoding.sampling import Sampler, Sampling
from forerun.decoding.tree import DraftTree
from forerun.drafting.bridge import SameTokens
from forerun.drafting.costs import TimedEngine
from forerun.drafting.drafter import BatchDrafter
from forerun.drafting.separate_model import SeparateModel


@dataclass
class TableCache:
    kept: tuple = ()
    pending: list = field(default_factory=list)
    unencoded = 0

    @property
    def length(self):
        return len(self.kept)

    def keep(self, path):
        sequences = [self.kept, *(self.pending[row] for row in path)]
        assert [sequence[:-1] for sequence in sequences[1:]] == sequences[:-1]
        self.kept, self.pending = sequences[-1], []

    def reach(self, length):
        return length

    def fork(self, length):
        assert length <= self.length
        return TableCache(self.kept[:length])

    def close(self):
        self.kept = ()


class TableLogits(list):
    def row(self, i):
        return self[i]

    def top(self, i, k):
        ids = np.argsort(-self[i])[:k].astype(np.int32)
        return Top(ids, self[i][ids], float(np.logaddexp.reduce(self[i])))


class TableModel:
    """With `blur`, it is a drafter for the model of the same seed. A `local` one ignores the length."""

    pass_bytes = pass_weights = 10**9
    traits = Traits()

    def __init__(self, vocab_size=4, *, seed=0, blur=0.0, scale=1.0, context_length=4096, local=False):
        self.vocab_size = vocab_size
        self.context_length = context_length
        self.passes = []

        @cache
        def logits(prefix):
            rng = np.random.default_rng([seed, 0 if local else len(prefix), *prefix[-6:]])
            own, noise = rng.normal(size=(2, vocab_size))
            return (scale * own + blur * noise).astype(np.float32)

        self.logits = logits

    def open(self, encoder_input=None):
        return TableCache()

    def run(self, batch):
        self.passes.append(sum(len(rows.tokens) for rows in batch))
        found = []
        for rows in batch:
            pending = rows.kv_cache.pending
            for token, parent in zip(rows.tokens, rows.parents, strict=True):
                pending.append((*(rows.kv_cache.kept if parent < 0 else pending[parent]), token))
                assert len(pending[-1]) <= self.context_length
            found.append(TableLogits(self.logits(prefix) for prefix in pending[len(pending) - rows.wanted :]))
            found[-1].hidden = np.zeros((len(rows.tokens), len(rows.hidden_layers), 1), np.float32)
        return found


class Collector:
    def __init__(self, end_tokens=()):
        self.end_tokens = end_tokens
        self.tokens, self.logits, self.outcome = [], [], None

    def token(self, token, logits, drafted):
        self.tokens.append(token)
        self.logits.append(logits.tobytes())
        return token in self.end_tokens

    def end(self, outcome):
        assert self.outcome is None
        self.outcome = outcome


class RandomTrees:
    """Random trees, of which a random share of the true future is one branch."""

    def __init__(self, seed, truth, vocab_size):
        self.rng, self.truth, self.vocab_size = np.random.default_rng(seed), truth, vocab_size

    def __call__(self, tokens, depth):
        tree, tip = DraftTree(tokens[-1]), 0
        for _ in range(self.rng.integers(0, 20)):
            right = self.rng.random() < 0.3
            parent = tip if right else int(self.rng.integers(len(tree)))
            place = len(tokens) + len(tree.paths[parent])
            if len(tree.paths[parent]) < depth:
                node = tree.add(
                    parent, self.truth[place] if right else int(self.rng.integers(self.vocab_size))
                )
                tip = node if right else tip
        return tree


def request(engine, prompt, max_tokens, *, seed=0, draft=None, end_tokens=(), rule=None, **settings):
    sampler = Sampler(Sampling(**settings), seed, prompt, engine.vocab_size)
    made = Request(prompt, max_tokens, sampler, Collector(end_tokens), draft)
    made.rule, made.end_tokens = rule or made.rule, frozenset(end_tokens)
    return made


def finish(loop, *requests):
    for each in requests:
        loop.add(each)
    while loop.scheduler.busy:
        loop.step()
    return [each.listener for each in requests]


def drafting_loop(target, small=None, function=None):
    target = target if isinstance(target, TimedEngine) else TimedEngine(target)
    model = small and SeparateModel(small, SameTokens(target.vocab_size, small.vocab_size))
    return Loop(target, BatchDrafter(target, model, function))


def decode(engine, *arguments, small=None, function=None, **keywords):
    drafts = isinstance(keywords.get("draft"), DraftSettings)
    loop = drafting_loop(engine, small, function) if drafts else Loop(engine)
    [result] = finish(loop, request(engine, *arguments, **keywords))
    if isinstance(result.outcome, Exception):
        raise result.outcome
    return result


def check_drafted_together(engine, chunk, requests, plain, accepted):
    """With random trees and in company, each gives its `plain` run's bits, and accepts at least so many."""
    for each, run in zip(requests, plain, strict=True):
        each.draft = RandomTrees(chunk, each.prompt + run.tokens, engine.vocab_size)
    for run, expected in zip(finish(Loop(engine, prefill_chunk=chunk), *requests), plain, strict=True):
        assert (run.tokens, run.logits) == (expected.tokens, expected.logits)
        assert run.outcome.accepted >= accepted
