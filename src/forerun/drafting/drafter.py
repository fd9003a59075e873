"""Drafting for the whole batch: planned trees, fixed chains and beams, which share their passes."""

import math
from collections.abc import Sequence

from forerun.decoding.drafter import OtherRows
from forerun.decoding.request import DraftSettings
from forerun.decoding.sequence import SequenceState, each
from forerun.decoding.tree import DraftTree
from forerun.drafting.answers import DraftFunction
from forerun.drafting.beams import BeamDraft
from forerun.drafting.chain import model_chain, source_chain
from forerun.drafting.costs import CostModel, TimedEngine
from forerun.drafting.draft_model import DraftModel, Passes, source_name
from forerun.drafting.forced import Forced
from forerun.drafting.function import Function, Rationed
from forerun.drafting.ledger import Ledger
from forerun.drafting.lookup import Lookup
from forerun.drafting.plan import CONTEXT_GAIN, Plan, horizon
from forerun.drafting.planner import Planner, seconds_saved, token_seconds
from forerun.drafting.shared_passes import SharedPasses
from forerun.drafting.source import DraftSource

# Of the target's prefill, the most that the draft model's may add to the wait for the first token.
_PREFILL_SHARE = 0.1


class BatchDrafter:
    """Requests share nothing through it but the times of passes and the prefix cache."""

    def __init__(
        self, target: TimedEngine, model: DraftModel | None, function: DraftFunction | None = None
    ) -> None:
        self.model = model
        self.prefix_caches = model.prefix_caches if model else ()
        self._target, self._function = target, function
        self._costs = CostModel(target, model.engine if model else None)
        self._plans: dict[SequenceState, Plan] = {}
        self._chain_sources: dict[SequenceState, tuple[str, DraftSource]] = {}
        self._beams: dict[SequenceState, BeamDraft] = {}
        self._token_seconds = 0.0  # in the round that is being planned

    def prefill(self, sequences: Sequence[SequenceState], company: int) -> None:
        if self.model is not None:
            passes = SharedPasses(self.model.engine)
            for sequence in sequences:
                if _settings(sequence).length is None:
                    passes.start(sequence, self._prefill(self.model, sequence, company))
            passes.finish(sequences)

    def draft(self, sequences: Sequence[SequenceState], others: OtherRows) -> dict[SequenceState, DraftTree]:
        passes = SharedPasses(self.model.engine if self.model else self._target)
        planned = [it for it in sequences if it.search is None and _settings(it).length is None]
        fixed = each([it for it in sequences if it not in planned], lambda it: self._start_fixed(it, passes))
        rows = sum(_settings(it).length or it.new_rows(tree) for it, tree in fixed.items())
        others = OtherRows(others.sequences + len(fixed), others.tree_rows + rows, others.prefill_rows)
        if self._target.traits.shares_passes:
            groups = [planned] if planned else []
        else:
            groups, others = [[it] for it in planned], OtherRows()
        planners = []
        for group in groups:
            self._token_seconds = token_seconds(self._costs, len(group), others)
            if plans := list(each(group, self._begin_plan).values()):
                planners.append(Planner(self._costs, plans, others))

        while level := [item for planner in planners for item in planner.next_level().items()]:
            for it, nodes in level:
                passes.start(it.sequence, it.expand(nodes))
            passes.finish([plan.sequence for plan, _ in level])
        passes.finish(fixed)
        return fixed | {sequence: tree for planner in planners for sequence, tree in planner.trees().items()}

    def release(self, sequence: SequenceState) -> None:
        self._beams.pop(sequence, None)
        if sequence in self._plans:
            self._plans[sequence].release()
        if sequence.done:
            self._plans.pop(sequence, None)
            self._chain_sources.pop(sequence, None)
        if self.model is not None:
            self.model.release(sequence)

    def _prefill(self, model: DraftModel, sequence: SequenceState, company: int) -> Passes:
        """Only what a short reply would earn back. The rest waits until the reply has done so."""
        costs, row, stats = self._costs, self._costs.draft_prefill_row(), sequence.stats
        saved = seconds_saved(costs, model.hit_rates, company if self._target.traits.shares_passes else 1)
        earned = saved * horizon(sequence) / row  # in rows
        target_seconds = (stats.prompt_tokens - stats.cached_tokens) * costs.target_prefill_row()
        round_ = model.begin(sequence, sequence.tokens, DraftTree(sequence.tokens[-1]), CONTEXT_GAIN * earned)
        if 0 < round_.backlog <= earned:
            yield from round_.prefill(int(_PREFILL_SHARE * target_seconds / row))

    def _begin_plan(self, sequence: SequenceState) -> Plan:
        if sequence not in self._plans:
            sampler, ledger = sequence.request.sampler, Ledger()
            sources: dict[str, DraftSource] = {"lookup": _lookup(sequence)}
            if sampler.can_force:
                sources["forced"] = Forced(sampler)
            if self._function is not None:
                sources["function"] = Rationed(self._function, sampler, ledger, lambda: self._token_seconds)
            chains = self._target.traits.draft_shapes == "chains"
            self._plans[sequence] = Plan(sequence, sources, self.model, chains, ledger)
        self._plans[sequence].begin(self._costs.target_pass()[0] / self._costs.draft_prefill_row())
        return self._plans[sequence]

    def _start_fixed(self, sequence: SequenceState, passes: SharedPasses) -> DraftTree:
        """A tree that the planner has no say in. It is complete once the `passes` have finished."""
        settings, sampler = _settings(sequence), sequence.request.sampler
        model = None if settings.prediction else self.model
        if (search := sequence.search) is not None:
            if sequence not in self._beams:
                if model and (model.is_head or model.engine.traits.draft_shapes != "trees"):
                    model = None
                self._beams[sequence] = BeamDraft(self._costs, _lookup(sequence), model, settings.length)
            passes.start(sequence, self._beams[sequence].grow(sequence, search))
            return search.tree
        chain, length = DraftTree(sequence.tokens[-1]), min(settings.length or 0, sequence.max_depth)
        ends, drawing = sequence.request.end_tokens, sampler if settings.sampled else None
        if model is None:
            name, source = self._chain_source(sequence)
            source.begin(sequence.tokens, chain)
            source_chain(name, source, chain, length, ends, drawing)
            return chain
        round_ = model.begin(sequence, sequence.tokens, chain, math.inf)
        passes.start(sequence, model_chain(source_name(model), round_, chain, length, ends, drawing))
        return chain

    def _chain_source(self, sequence: SequenceState) -> tuple[str, DraftSource]:
        if sequence not in self._chain_sources:
            function = None if _settings(sequence).prediction else self._function
            own = Function(function, sequence.request.sampler) if function else None
            self._chain_sources[sequence] = ("function", own) if own else ("lookup", _lookup(sequence))
        return self._chain_sources[sequence]


def _settings(sequence: SequenceState) -> DraftSettings:
    assert isinstance(sequence.request.draft, DraftSettings)
    return sequence.request.draft


def _lookup(sequence: SequenceState) -> Lookup:
    encoder_input = sequence.request.encoder_input
    return Lookup(_settings(sequence).prediction, encoder_input.tokens if encoder_input else ())
