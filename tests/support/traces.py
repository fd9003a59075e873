"""What must hold between any reply and its trace."""

import pytest


def check_trace(reply, guessed=None):
    """`guessed` is each piece's flag."""
    rounds, stats, tokens, flags = reply.trace, reply.stats, reply.token_ids[:1], [False]
    for each in rounds:
        assert each.position == len(tokens)
        path = [each.tree[index] for index in each.accepted]
        assert [node.parent for node in path] == [None, *each.accepted][: len(path)]
        assert [node.token_id for node in path] == each.token_ids[: len(path)]
        assert [node.token for node in path] == each.tokens[: len(path)]
        # Only the last round may end before the target's own token.
        assert len(each.token_ids) - len(path) in (1, each is not rounds[-1])
        for index, node in enumerate(each.tree):
            assert node.parent is None or node.parent < index
            assert node.depth == 1 + (0 if node.parent is None else each.tree[node.parent].depth)
            # A test's own trees have no source.
            assert [node.chance, node.q].count(None) == (1 if node.source else 2)
            assert 0 <= (node.chance or node.q or 0) <= 1 + 1e-9
        assert min(each.draft_seconds, each.verify_seconds) >= 0
        tokens = tokens + each.token_ids
        flags += [place < len(path) for place in range(len(each.token_ids))]
    assert tokens == reply.token_ids
    assert guessed in (None, flags)
    counts = len(rounds), sum(len(each.tree) for each in rounds), sum(len(each.accepted) for each in rounds)
    assert counts == (stats.target_passes, stats.drafted, stats.accepted)
    seconds = sum(each.draft_seconds + each.verify_seconds for each in rounds)
    assert seconds <= stats.decode_seconds or seconds == pytest.approx(stats.decode_seconds)
