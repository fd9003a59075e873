"""The search for a round's trees. It counts in expected tokens, and prices time at the batch's own rate.

Maximizing each round's expected tokens less the price of its time maximizes tokens a second overall. All
requests wait for every row and every pass of the draft model, so there is one price and one budget.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from forerun.decoding.drafter import OtherRows
from forerun.decoding.sequence import SequenceState
from forerun.decoding.tree import ROOT, DraftTree
from forerun.drafting.costs import RETRY_SHARE, CostModel
from forerun.drafting.plan import Plan, horizon

_USUAL_DEPTH = 6
_BLOCKS_STAKED = 2
_MAX_BUDGET = 96  # draft tokens in a pass


def seconds_saved(costs: CostModel, hit_rates: Sequence[float], company: int) -> float:
    """What a usual draft model saves on each token of a batch, with chains of the best length."""
    passes, lengths = costs.target_pass(), np.arange(_USUAL_DEPTH + 1)
    rounds = passes[company * (lengths + 1) - 1] + lengths * costs.draft_pass()[company - 1]
    return float(passes[company - 1] - (rounds / np.cumsum(hit_rates[0] ** lengths)).min()) / company


def token_seconds(costs: CostModel, plans: int, others: OtherRows) -> float:
    """A token's share of a plain pass, which a draft token can save, or 0 if the round must be plain."""
    company = plans + others.sequences
    if costs.needs_timing(company) and not any(others):  # Every price is counted from a plain round.
        return 0.0
    return float(costs.target_pass()[company - 1]) / company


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
        # A block's pass is paid whole even for a miss. Without this, one early miss could idle it for long.
        if plans[0].slots > 1:
            self._credit += min(self._plain, _BLOCKS_STAKED * costs.draft_pass()[plans[0].slots - 1])
        if not token_seconds(costs, len(plans), others):
            self._credit = -math.inf
        rows = min(len(plans) + others.tree_rows + others.prefill_rows, len(seconds) - _MAX_BUDGET)
        # What 0, 1, 2 and more draft tokens add to the pass.
        self._row_seconds = seconds[rows - 1 :][: _MAX_BUDGET + 1] - seconds[rows - 1]
        self._drafting = self._prefilling = 0.0  # the seconds spent so far
        self._draft_seconds_before = costs.draft_seconds
        self._cutoff = 1.0  # the least worth that the last `_gains` gave a row

    def next_level(self) -> dict[Plan, list[int]]:
        """The nodes that the draft model should expand in its next pass. Empty if no pass would pay."""
        level = {plan: nodes for plan in self._plans if (nodes := plan.frontier())}
        gains = self._gains(level)
        while losing := [
            plan for plan in gains if gains[plan] <= self._own_price(plan) and not self._retries(plan)
        ]:
            gains = self._gains({plan: level[plan] for plan in gains if plan not in losing})
        if not gains:
            return {}
        level = {plan: self._useful(plan, level[plan]) for plan in gains}
        seconds = self._costs.draft_pass()[sum(plan.rows(nodes) for plan, nodes in level.items()) - 1]
        prefill = sum(map(self._prefill_seconds, level))
        price = self._rate * seconds + sum(map(self._own_price, level))
        # A level also opens the way to the next, which is worth having if it is cheap.
        gain = sum(gains[plan] * (1 + max(0.0, plan.hit_rates[0] - price / len(level))) for plan in level)
        pays = gain > price and self._drafting + seconds + prefill + self._row_seconds[1] <= self._credit
        if not pays and not all(map(self._retries, level)):
            return {}
        self._drafting += seconds + prefill
        self._prefilling += prefill
        if not pays and self._credit > -math.inf:  # a retry's draft token may have a row too
            self._credit = max(self._credit, self._drafting + self._row_seconds[1])
        return level

    def trees(self) -> dict[SequenceState, DraftTree]:
        """Gives the rows to the best draft tokens of all plans, and enters the round in their ledgers."""
        plans = [plan for plan in self._plans if not plan.sequence.done]
        # Neither a cost that was misjudged nor a moment's hiccup should empty the ledgers.
        self._drafting = min(self._drafting, self._costs.draft_seconds - self._draft_seconds_before)
        ranked = [(plan.candidates.worths[node], plan, node) for plan in plans for node in plan.ranked()]
        ranked.sort(key=lambda each: -each[0])
        rows = self._budget([worth for worth, _, _ in ranked]).rows
        chosen: dict[Plan, list[int]] = {plan: [ROOT] for plan in plans}
        for _, plan, node in ranked[:rows]:
            chosen[plan].append(node)
        passes = 1 + (self._row_seconds[rows] + self._drafting) / self._plain
        row_price = self._rate * float((self._row_seconds[1:] / np.arange(1, _MAX_BUDGET + 1)).min())
        for plan, nodes in chosen.items():
            plan.row_price = row_price
            expected = sum(plan.candidates.worths[node] for node in nodes)
            plan.ledger.spend(passes, self._prefilling / self._plain, expected, plan.used_model)
        return {plan.sequence: plan.tree(nodes) for plan, nodes in chosen.items()}

    def _gains(self, level: Mapping[Plan, list[int]]) -> dict[Plan, float]:
        """Each plan's share of the tokens that expanding these nodes should gain.

        A draft model is sure of some tokens and unsure of others, and the budget takes only the sure ones.
        So the gain is the mean of two cases, in which the plans are sure and unsure by turns.
        """
        if not level:
            return {}
        known = [plan.candidates.worths[node] for plan in self._plans for node in plan.ranked()]
        before, gains, self._cutoff = self._budget(known).value, dict.fromkeys(level, 0.0), 1.0
        for case in (0, 1):
            imagined = {plan: plan.imagined(level[plan], sure=i % 2 == case) for i, plan in enumerate(level)}
            budget = self._budget([*known, *chain.from_iterable(imagined.values())])
            shares = {
                plan: sum(it for it in worths if it >= budget.cutoff) for plan, worths in imagined.items()
            }
            total, self._cutoff = sum(shares.values()) or 1, min(self._cutoff, budget.cutoff)
            for plan, share in shares.items():
                gains[plan] += (budget.value - before) / 2 * share / total
        return gains

    def _useful(self, plan: Plan, nodes: list[int]) -> list[int]:
        """The best node, and those others whose children would probably get rows."""
        least = 0.8 * self._cutoff / max(plan.hit_rates[0], 1e-9)
        return [nodes[0], *(node for node in nodes[1:] if plan.candidates.worths[node] >= least)]

    def _budget(self, worths: Sequence[float]) -> _Budget:
        """How many of the worthiest draft tokens pay for their rows, within the credit."""
        best = sorted(worths, reverse=True)[:_MAX_BUDGET]
        seconds = self._row_seconds[: len(best) + 1]
        values = np.cumsum([0.0, *best]) - self._rate * seconds
        values[1:][self._drafting + seconds[1:] > self._credit] = -np.inf
        rows = int(values.argmax())
        return _Budget(rows, float(values[rows]), best[rows - 1] if rows else 1.0)

    def _prefill_seconds(self, plan: Plan) -> float:
        return plan.backlog * self._costs.draft_prefill_row()

    def _own_price(self, plan: Plan) -> float:
        """The draft model's prefill is paid once, and serves all the rounds that are left."""
        return self._rate * self._prefill_seconds(plan) * plan.ledger.speedup / horizon(plan.sequence)

    def _retries(self, plan: Plan) -> bool:
        """An idle draft model is tried again, rarely, in case its hit rate or its cost was misjudged."""
        seconds = len(self._plans) * self._costs.least_draft_seconds(plan.backlog)
        return not plan.used_model and seconds < RETRY_SHARE * plan.ledger.idle_passes * self._plain
