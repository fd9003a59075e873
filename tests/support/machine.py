"""A simulated machine, whose clock is the sum of its passes' known costs."""

from support.table import TableModel, decode

from forerun.decoding import prefill, sequence
from forerun.decoding.request import DraftSettings
from forerun.drafting import costs, function
from forerun.drafting.costs import TimedEngine

PROMPT = list(range(30))
VOCAB, LENGTH = 200, 200


class Machine:
    def __init__(self, monkeypatch, ridge=6):
        self.now, self.ridge = 0.0, ridge
        for module in (costs, function, sequence, prefill):
            monkeypatch.setattr(module, "time", self)

    def perf_counter(self):
        return self.now

    def engine(self, seconds, **table):
        model = TableModel(VOCAB, **{"scale": 5, "local": True} | table)
        model.pass_bytes, run = int(seconds * 25e9), model.run

        def timed(batch):
            self.now += seconds * max(1, sum(len(rows.tokens) for rows in batch) / self.ridge)
            return run(batch)

        model.run = timed
        return model

    def race(self, small=None, function=lambda truth: None, prediction=lambda truth: (), **settings):
        """The speed-up end to end, and the speculative run's statistics."""
        target = TimedEngine(self.engine(1.0))
        plain = decode(target, PROMPT, LENGTH, **settings)
        plain_seconds, draft = self.now, DraftSettings(prediction=prediction(plain.tokens))
        run = decode(
            target, PROMPT, LENGTH, draft=draft, small=small, function=function(plain.tokens), **settings
        )
        assert run.tokens == plain.tokens
        return plain_seconds / (self.now - plain_seconds), run.outcome
