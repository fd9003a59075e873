"""The forward stage: one pass of the target over every prefill chunk and draft tree."""

import logging
from collections.abc import Mapping

from forerun.decoding.engine import Engine, Output, Rows, chain_parents
from forerun.decoding.sequence import SequenceState, each
from forerun.decoding.tree import DraftTree


def forward(
    target: Engine, batch: Mapping[SequenceState, int], trees: Mapping[SequenceState, DraftTree]
) -> dict[SequenceState, Output]:
    running = [sequence for sequence in batch if not sequence.done]
    return run_pass(target, each(running, lambda it: _rows(it, batch[it], trees.get(it))))


def run_pass(engine: Engine, batch: Mapping[SequenceState, Rows]) -> dict[SequenceState, Output]:
    """A pass that fails changes no KV cache, so each sequence can run again alone to find the cause."""
    if len(batch) > 1 and engine.traits.shares_passes:
        try:
            return dict(zip(batch, engine.run(list(batch.values())), strict=True))
        except Exception:
            message = "A pass for %d sequences failed, so each runs alone."
            logging.getLogger("forerun").warning(message, len(batch), exc_info=True)
    return each(batch, lambda sequence: engine.run([batch[sequence]])[0])


def _rows(sequence: SequenceState, chunk: int, tree: DraftTree | None) -> Rows:
    kv_cache = sequence.kv_cache
    assert kv_cache is not None
    tokens, parents = sequence.tokens[kv_cache.length : kv_cache.length + chunk], chain_parents(chunk)
    if tree is None:
        return Rows(kv_cache, tokens, parents, 0)
    if sequence.search is not None:
        return sequence.search.rows(kv_cache)
    if sequence.choosing:
        return sequence.choosing.rows(kv_cache, sequence.tokens)
    return Rows(
        kv_cache, tokens + tree.tokens, parents + [chunk + parent for parent in tree.parents], len(tree)
    )
