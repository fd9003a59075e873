"""The draft stage: a tree for each sequence whose prefill is done."""

from collections.abc import Mapping

from forerun.decoding.drafter import Drafter, OtherRows
from forerun.decoding.memory import MAX_TREE_ROWS
from forerun.decoding.request import DraftSettings
from forerun.decoding.sequence import SequenceState, each
from forerun.decoding.tree import DraftTree


def draft(
    drafter: Drafter | None, batch: Mapping[SequenceState, int], company: int
) -> dict[SequenceState, DraftTree]:
    """`company` counts the sequences that hold a place, whether or not they are in this pass."""
    ready = [sequence for sequence, chunk in batch.items() if _needs_logits(sequence, chunk)]
    trees = each(ready, lambda sequence: _own_tree(sequence, company))
    if drafter is None:
        return trees
    served = [it for it in trees if isinstance(it.request.draft, DraftSettings) and not it.choosing]
    starting = [it for it in served if it.search is None and it.blank is None and not it.stats.new_tokens]
    asking = list(filter(_can_speculate, served))
    own = {sequence: tree for sequence, tree in trees.items() if sequence not in asking}
    rows = sum(sequence.new_rows(tree) for sequence, tree in own.items())
    try:
        drafter.prefill(starting, company)
        return {
            **own,
            **drafter.draft(asking, OtherRows(len(batch) - len(asking), rows, sum(batch.values()))),
        }
    except Exception as error:  # The drafter could not tell which request caused it.
        for sequence in (*starting, *asking):
            sequence.error, sequence.done = error, True
        return own


def _needs_logits(sequence: SequenceState, chunk: int) -> bool:
    """The first token comes with the prefill's last chunk.

    Beams, and a reply that resumes, wait a round for the whole KV cache, which a self-draft forks.
    So does the first of a prompt's samples, since a recurrent KV cache forks only at its end.
    So does a tree to score, since the transformers engine would build its mask over the whole chunk.
    """
    if sequence.choosing:
        return not sequence.to_prefill
    score_tree = sequence.request.score_tree
    waits = sequence.search is not None or sequence.stats.new_tokens or sequence.lends_prefill
    return sequence.to_prefill == (0 if waits or (score_tree and score_tree.rows > 1) else chunk)


def _can_speculate(sequence: SequenceState) -> bool:
    """The first token comes from the prefill alone."""
    if sequence.search is not None:
        return sequence.search.length > 0
    return sequence.stats.new_tokens > 0 and sequence.max_depth > 0


def _own_tree(sequence: SequenceState, company: int) -> DraftTree:
    """The tree that it has without the model's drafter."""
    if sequence.search is not None and sequence.kv_cache is not None:
        return sequence.search.begin(sequence.kv_cache, sequence.tokens)
    if sequence.request.score_tree is not None and sequence.blank is None:
        return sequence.request.score_tree.below(sequence.tokens[-1])
    if sequence.choosing:
        return sequence.choosing.tree(sequence.tokens[-1], MAX_TREE_ROWS // company)
    if callable(own := sequence.request.draft) and _can_speculate(sequence):
        return own(sequence.tokens, min(sequence.max_depth, max(1, MAX_TREE_ROWS // company - 1)))
    return DraftTree(sequence.tokens[sequence.root])
