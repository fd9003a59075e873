import numpy as np
import pytest
from support.table import TableModel, request

from forerun.decoding.sequence import SequenceState
from forerun.decoding.tree import DraftTree
from forerun.drafting.bridge import SameTokens
from forerun.drafting.separate_model import SeparateModel
from forerun.drafting.shared_passes import SharedPasses


class Witness(TableModel):
    """Remembers the sequence that each wanted row has really seen."""

    def run(self, batch):
        found = super().run(batch)
        pending = batch[0].kv_cache.pending
        self.seen = pending[len(pending) - batch[0].wanted :]
        return found


@pytest.mark.parametrize(("context", "prompt_length"), [(4096, 5), (4096, 1500), (40, 100), (8, 3)])
@pytest.mark.parametrize("rationed", [False, True])
def test_its_cache_stays_in_step_through_trees_idle_rounds_and_truncation(context, prompt_length, rationed):
    rng, engine = np.random.default_rng(0), Witness(3, context_length=context)
    tokens = rng.integers(0, 3, prompt_length).tolist()
    model, sequence = SeparateModel(engine, SameTokens(3, 3)), SequenceState(request(engine, tokens, 999))
    passes, checked = SharedPasses(model.engine), 0
    for _ in range(80):
        tree, level = DraftTree(tokens[-1]), [0]
        round_ = model.begin(sequence, tokens, tree, rng.choice([0, 0, 0, 2000]) if rationed else np.inf)
        for _ in range(rng.integers(0, 4)):
            passes.start(sequence, round_.expand(level))
            passes.finish([sequence])
            answered = [node for node in level if round_.odds(node)]
            for node, seen in zip(answered, engine.seen, strict=False):
                whole = (*tokens, *tree.paths[node])
                heads = [min(context * 3 // 4, limit) // 4 for limit in (1024, 64)[: 1 + rationed]]
                assert seen in [whole[:head] + whole[head + len(whole) - len(seen) :] for head in heads]
                assert (seen == whole) if prompt_length == 5 and not rationed else len(seen) < 1400
                checked += 1
            level = sorted({tree.add(node, int(rng.integers(3))) for node in level for _ in range(2)})
        tokens = tokens + rng.integers(0, 3, rng.integers(1, 4)).tolist()
    assert checked > 50
    assert sequence.error is None
