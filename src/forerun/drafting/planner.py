"""The search for a round's trees. It counts in expected tokens, and prices time at the batch's own rate.

Maximizing each round's expected tokens less the price of its time maximizes tokens a second overall. All
requests wait for every row and every pass of the draft model, so there is one price and one budget.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from forerun.decoding.drafter import OtherRows
from forerun.decoding.sequence import SequenceState
from forerun.decoding.tree import ROOT, DraftTree
from forerun.drafting.costs import RETRY_SHARE, CostModel
from forerun.drafting.plan import Plan

_USUAL_DEPTH = 6
_MAX_BUDGET = 96  # draft tokens in a pass


def seconds_saved(costs: CostModel, hit_rates: Sequence[float], company: int) -> float:
    """What a usual draft model saves on each token of a batch, with chains of the best length."""
    passes, lengths = costs.target_pass(), np.arange(_USUAL_DEPTH + 1)
    rounds = passes[company * (lengths + 1) - 1] + lengths * costs.draft_pass()[company - 1]
    return float(passes[company - 1] - (rounds / np.cumsum(hit_rates[0] ** lengths)).min()) / company


class _Budget(NamedTuple):
    rows: int
    value: float  # their expected tokens less their price
    cutoff: float  # the least worth among them


class Planner:
    """One round's, for plans that share a pass of the target."""

    def __init__(self, costs: CostModel, plans: Sequence[Plan], others: OtherRows) -> None:
        self._costs, self._plans = costs, plans
        seconds = costs.target_pass()
        self._plain = float(seconds[len(plans) + others.sequences - 1])  # a round with no draft tokens
        self._rate = (sum(plan.ledger.speedup for plan in plans) + others.sequences) / self._plain
        self._credit = self._plain * sum(plan.ledger.credit for plan in plans) / len(plans)
        if not costs.has_timed(len(plans) + others.sequences) and not any(others):
            self._credit = 0.0  # every price is counted from a plain round, so the first ones are plain
        rows = min(len(plans) + others.tree_rows + others.prefill_rows, len(seconds) - _MAX_BUDGET)
        self._row_seconds = (
            seconds[rows - 1 :][: _MAX_BUDGET + 1] - seconds[rows - 1]
        )  # for 0, 1, ... draft tokens
        self._drafting = self._prefilling = 0.0  # the seconds spent so far

    def next_level(self) -> dict[Plan, list[int]]:
        """The nodes that the draft model should expand in its next pass. None if no pass would pay."""
        level = {plan: nodes for plan in self._plans if (nodes := plan.frontier())}
        while level:
            level, gains = self._gains(level)
            if not (
                dear := {
                    plan for plan in level if gains[plan] <= self._own_price(plan) and not self._retries(plan)
                }
            ):
                break
            level = {plan: nodes for plan, nodes in level.items() if plan not in dear}
        if not level:
            return {}
        seconds = self._costs.draft_pass()[sum(map(len, level.values())) - 1]
        prefill = sum(map(self._prefill_seconds, level))
        price = self._rate * seconds + sum(map(self._own_price, level))
        # A level also opens the way to the next, which is worth having if it is cheap.
        gain = sum(gains[plan] * (1 + max(0.0, plan.hit_rates[0] - price / len(level))) for plan in level)
        pays = gain > price and seconds + prefill + self._row_seconds[1] <= self._credit - self._drafting
        if not pays and not all(map(self._retries, level)):
            return {}
        self._drafting += seconds + prefill
        self._prefilling += prefill
        return level

    def trees(self) -> dict[SequenceState, DraftTree]:
        """Gives the rows to the best draft tokens of all plans, and enters the round in their ledgers."""
        plans = [plan for plan in self._plans if not plan.sequence.done]
        ranked = [(plan.candidates.worths[node], plan, node) for plan in plans for node in plan.ranked()]
        ranked.sort(key=lambda each: -each[0])
        rows = self._budget([worth for worth, _, _ in ranked], self._credit - self._drafting).rows
        chosen: dict[Plan, list[int]] = {plan: [ROOT] for plan in plans}
        for _, plan, node in ranked[:rows]:
            chosen[plan].append(node)
        passes = 1 + (self._row_seconds[rows] + self._drafting) / self._plain
        for plan, nodes in chosen.items():
            expected = sum(plan.candidates.worths[node] for node in nodes)
            plan.ledger.spend(passes, self._prefilling / self._plain, expected, plan.used_model)
        return {plan.sequence: plan.candidates.tree.pruned(nodes) for plan, nodes in chosen.items()}

    def _gains(self, level: Mapping[Plan, list[int]]) -> tuple[dict[Plan, list[int]], dict[Plan, float]]:
        """The nodes whose children would probably get rows, and each plan's share of the gain.

        A draft model is sure of some tokens and unsure of others, and the budget takes only the sure ones.
        So the gain is the mean over two cases, in which the plans are sure and unsure by turns.
        """
        known = [plan.candidates.worths[node] for plan in self._plans for node in plan.ranked()]
        credit, gains, cutoff = self._credit - self._drafting, dict.fromkeys(level, 0.0), 1.0
        before = self._budget(known, credit).value
        for case in (0, 1):
            imagined = {plan: plan.imagined(level[plan], sure=i % 2 == case) for i, plan in enumerate(level)}
            budget = self._budget([*known, *chain.from_iterable(imagined.values())], credit)
            shares = {
                plan: sum(worth for worth in imagined[plan] if worth >= budget.cutoff) for plan in level
            }
            for plan, share in shares.items():
                gains[plan] += (budget.value - before) / 2 * share / (sum(shares.values()) or 1)
            cutoff = min(cutoff, budget.cutoff)
        useful = {
            plan: [
                node
                for node in nodes
                if node == ROOT or plan.candidates.worths[node] * plan.hit_rates[0] >= 0.8 * cutoff
            ]
            for plan, nodes in level.items()
        }
        return {plan: nodes for plan, nodes in useful.items() if nodes}, gains

    def _budget(self, worths: Sequence[float], most_seconds: float) -> _Budget:
        best = sorted(worths, reverse=True)[:_MAX_BUDGET]
        seconds = self._row_seconds[: len(best) + 1]
        values = np.where(
            seconds <= max(0.0, most_seconds), np.cumsum([0.0, *best]) - self._rate * seconds, -np.inf
        )
        rows = int(values.argmax())
        return _Budget(rows, float(values[rows]), best[rows - 1] if rows else 1.0)

    def _prefill_seconds(self, plan: Plan) -> float:
        return (
            0.0
            if plan.used_model or plan.round is None
            else plan.round.backlog * self._costs.draft_prefill_row()
        )

    def _own_price(self, plan: Plan) -> float:
        """The draft model's prefill is paid once, and serves all the rounds that are left."""
        return self._rate * self._prefill_seconds(plan) * plan.ledger.speedup / plan.horizon

    def _retries(self, plan: Plan) -> bool:
        """An idle draft model is tried again, rarely, in case its hit rate or its cost was misjudged."""
        if plan.used_model or plan.round is None:
            return False
        seconds = len(self._plans) * self._costs.least_draft_seconds(plan.round.backlog)
        return seconds < RETRY_SHARE * plan.ledger.idle_passes * self._plain
