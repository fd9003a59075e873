"""The speed-up at each gamma, by the paper's formula and with the costs that it leaves out."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Prediction:
    """`curve` has the speed-up for each gamma from 0. The rest is at the best of those."""

    gamma: int
    speedup: float
    operations: float
    curve: list[float]


def predict(
    alpha: float,
    c: float,
    c_operations: float,
    costs: Sequence[float],
    lengths: Sequence[int] = (),
    prefill: float = 0.0,
    reach: Sequence[float] = (),
    one_pass: bool = False,
) -> Prediction:
    """`costs[gamma]` is the target's pass over gamma + 1 rows. With all at 1, this is `theory.speedup`.

    Replies are endless, unless `lengths` gives each one's tokens after the first. Then each pays for the
    drafter's `prefill`, and for the whole of its last round.

    Without a single alpha, `reach` gives the chances of accepting at least 1, 2, ... draft tokens, as
    far as it can draft. With `one_pass`, a round pays the drafter's cost once and not for each draft token.
    """
    chances = [1.0, *reach] if reach else [alpha**gamma for gamma in range(len(costs))]
    tokens = list(accumulate(chances))

    def passes(gamma: int) -> int:
        return min(gamma, 1) if one_pass else gamma

    def speedup(gamma: int) -> float:
        round_ = passes(gamma) * c + costs[gamma]
        if not lengths or not gamma:
            return tokens[gamma] / round_
        rounds = _expected_rounds(chances[: gamma + 1], max(lengths))
        return sum(lengths) / sum(prefill + rounds[length] * round_ for length in lengths)

    curve = [speedup(gamma) for gamma in range(min(len(costs), len(chances)))]
    gamma = curve.index(max(curve))
    operations = (passes(gamma) * c_operations + gamma + 1) / tokens[gamma]
    return Prediction(gamma, curve[gamma], operations, curve)


def _expected_rounds(reach: Sequence[float], most: int) -> list[float]:
    """The rounds that it takes to get at least 0, 1, ... `most` tokens."""
    # The chances that a round accepts 0, 1, ... gamma draft tokens.
    chances = [at_least - more for at_least, more in pairwise([*reach, 0.0])]
    rounds = [0.0]
    for _ in range(most):
        rounds.append(1 + sum(chance * rest for chance, rest in zip(chances, reversed(rounds), strict=False)))
    return rounds
