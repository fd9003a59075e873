"""The commit stage: the KV cache keeps the walked path, and the round is counted."""

from forerun.decoding.sequence import SequenceState
from forerun.decoding.tree import DraftTree
from forerun.decoding.verify import Verdict


def commit(sequence: SequenceState, chunk: int, verdict: Verdict) -> None:
    if verdict.path is not None and sequence.kv_cache is not None:
        sequence.kv_cache.keep([*range(chunk), *(chunk + node for node in verdict.path)])
    if verdict.new_tokens or verdict.path is None:
        sequence.stats = sequence.counted(verdict.drafted, verdict.new_tokens, verdict.accepted)
        sequence.rounds += 1


def trace(sequence: SequenceState, tree: DraftTree | None, verdict: Verdict, *seconds: float) -> None:
    """Before the round is counted. As in the statistics, the first token belongs to the prefill."""
    tracer, position = sequence.request.tracer, sequence.stats.new_tokens
    if tracer is not None and tree is not None and position:
        tracer.record(position, sequence.tokens[-verdict.new_tokens :], tree, *seconds)
