"""The verify stage: the rule walks a draft tree, and the listener gets each token that stands."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from forerun.decoding.beam import BeamSearch
from forerun.decoding.choices import ChoiceSearch
from forerun.decoding.engine import Logits
from forerun.decoding.sampling import require_sound
from forerun.decoding.scoring import ScoreTree
from forerun.decoding.sequence import SequenceState
from forerun.decoding.tree import ROOT, DraftTree


class Verdict(NamedTuple):
    """What a pass gave one sequence."""

    path: Sequence[int] | None  # the nodes that were walked; a search commits its own rows, if any
    new_tokens: int = 0
    drafted: int = 0
    accepted: int = 0


def verify(sequence: SequenceState, tree: DraftTree | None, logits: Logits) -> Verdict:
    if tree is None:
        return Verdict([])
    if sequence.search is not None:
        return _verify_beams(sequence, sequence.search, logits)
    if sequence.choosing:
        sequence.choosing.verify(logits)
        return Verdict(None, _give_choice(sequence, sequence.choosing))
    if sequence.blank is not None:
        among = list(sequence.blank.among)
        sequence.tokens[sequence.blank.place] = among[logits.row(ROOT)[among].argmax()]
        sequence.blank = None
        return Verdict([ROOT])
    if sequence.request.score_tree is not None:
        return _score(sequence, sequence.request.score_tree, logits)
    return _walk(sequence, tree, logits)


def _walk(sequence: SequenceState, tree: DraftTree, logits: Logits) -> Verdict:
    request, accepted = sequence.request, 0
    if request.on_pass:
        request.on_pass(sequence.counted(len(tree) - 1))
    path: list[int] = []
    node: int | None = ROOT
    for token in request.rule(tuple(sequence.tokens), tree, logits, request.sampler):
        assert node is not None, "a rule went on past the end of its tree"
        path.append(node)
        if (choices := request.choices) and choices.is_due(
            reply := sequence.tokens[len(request.prompt) :], token
        ):
            choices.start(logits.row(node), len(reply), request.max_tokens - len(reply))
            return Verdict(path, len(path) - 1 + _give_choice(sequence, choices), len(tree) - 1, accepted)
        row, node = logits.row(node), tree.children[node].get(token)
        accepted += node is not None
        sequence.tokens.append(token)
        stop = request.listener.token(token, row, node is not None)
        sequence.done = stop or len(path) > sequence.max_depth
        if sequence.done:
            break
    return Verdict(path, len(path), len(tree) - 1, accepted)


def _score(sequence: SequenceState, tree: ScoreTree, logits: Logits) -> Verdict:
    """The KV cache ends where the next job forks it: before the root for a tree, and after it for a chain."""
    for node, edges in groupby(tree.edges, itemgetter(0)):
        row = require_sound(logits.row(node))
        for _, token in edges:
            sequence.request.listener.token(token, row, False)
    sequence.done = True
    return Verdict([ROOT] if tree.rows == 1 else [])


def _give_choice(sequence: SequenceState, choices: ChoiceSearch) -> int:
    """Its tokens come out together, if the search has ended. Gives their number."""
    for token, row in choices.steps:
        sequence.tokens.append(token)
        sequence.request.listener.token(token, row, False)
        sequence.done = True
    return len(choices.steps)


def _verify_beams(sequence: SequenceState, search: BeamSearch, logits: Logits) -> Verdict:
    """No token is certain until the search ends, so all come out then."""
    best, stats = search.verify(logits), sequence.stats
    if sequence.request.on_pass:
        sequence.request.on_pass(sequence.counted(search.drafted - stats.drafted))
    tokens = () if best is None else zip(best.tokens, best.steps, strict=True)
    for token, (row, drafted) in tokens:
        sequence.request.listener.token(token, row, drafted)
    sequence.done = best is not None
    new_tokens = 0 if best is None else len(best.tokens)
    return Verdict(None, new_tokens, search.drafted - stats.drafted, search.accepted - stats.accepted)
