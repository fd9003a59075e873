"""The record of a request's rounds, which `trace=True` asks for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forerun.decoding.tree import ROOT, DraftTree, Proposal


@dataclass(frozen=True, slots=True)
class DraftToken:
    """`chance` is the estimate that it is accepted if its parent is. One that was drawn has `q` instead."""

    token_id: int
    token: str
    parent: int | None  # its index in the tree, or None just below the root
    depth: int  # from 1
    source: str
    chance: float | None
    q: float | None


@dataclass(frozen=True, slots=True)
class Round:
    """One pass of the target. The times are those of the whole batch."""

    position: int  # in the reply, of the first token that it gave
    token_ids: list[int]
    tokens: list[str]
    tree: list[DraftToken]  # without the root, and with parents first
    accepted: list[int]  # indices in the tree, from the root down
    draft_seconds: float
    verify_seconds: float


class Tracer:
    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self.rounds: list[Round] = []
        self._token_bytes = token_bytes

    def record(self, position: int, tokens: Sequence[int], tree: DraftTree, *seconds: float) -> None:
        drafted = [self._draft_token(tree, node) for node in range(1, len(tree))]
        accepted = [node - 1 for node in tree.walk(tokens)[1:]]
        texts = [*map(self._text, tokens)]
        self.rounds.append(Round(position, list(tokens), texts, drafted, accepted, *seconds))

    def _draft_token(self, tree: DraftTree, node: int) -> DraftToken:
        token, parent, q = tree.tokens[node], tree.parents[node], tree.drawn_from.get(node)
        source, chance = tree.proposals.get(node, Proposal(""))
        return DraftToken(
            token,
            self._text(token),
            None if parent == ROOT else parent - 1,
            len(tree.paths[node]),
            source,
            chance,
            None if q is None else float(q[token]),
        )

    def _text(self, token: int) -> str:
        return self._token_bytes(token).decode(errors="backslashreplace")
