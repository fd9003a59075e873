"""Fits the table in src/forerun/drafting/priors.py, and prints its lines.

    pip install ".[transformers]" scipy
    python benchmarks/fit_priors.py FOLDER

Each target decodes the built-in prompts and fit_prompts.jsonl plainly, greedily and at temperature 0.8. At
every position, lookup and each draft model give their evidence, and the target's token is the label. The
records stay in FOLDER, so a second run only fits. Each pair weighs the same, whatever its number of tokens.
For each pair the script also prints the loss of a fit to all the others, which shows how well a prior carries
over to a pair that it has never seen.
"""

import argparse
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize

from forerun.decoding.drafter import OtherRows
from forerun.decoding.loop import Loop
from forerun.decoding.sequence import SequenceState
from forerun.decoding.tree import ROOT, DraftTree
from forerun.drafting import priors
from forerun.drafting.lookup import Lookup
from forerun.drafting.priors import JointEvidence, log_odds
from forerun.drafting.shared_passes import SharedPasses
from forerun.frontend.frontend import Frontend
from forerun.loading.load import load_pairs
from forerun.loading.progress import Progress
from forerun.settings.load import LoadOptions
from forerun.tools.bench.prompts import BUILT_IN, read_cases

SMALL, COPY = "HuggingFaceTB/SmolLM2-135M-Instruct", "quantized"
# Each target's drafts, and the step at which it takes prompts.
TARGETS = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ([SMALL, COPY], 1),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ([SMALL, COPY], 2),
    "HuggingFaceTB/SmolLM3-3B": ([SMALL, COPY], 4),
    "google/flan-t5-base": (["google/flan-t5-small"], 1),
    "openai-community/gpt2": (["distilbert/distilgpt2"], 4),
}
MAX_TOKENS, TEMPERATURES = 96, (0.0, 0.8)
RIDGE = 1e-4  # keeps a weight finite where its evidence is never wrong

Choice = tuple[dict[int, Any], int]
"""Each suggested token's evidence, and the token that came."""


@dataclass
class Reply:
    prompt: list[int]
    temperature: float
    tokens: list[int] = field(default_factory=list)
    evidence: list[dict[str, dict]] = field(default_factory=list)  # for each token after the first, by draft


class Recorder:
    """A drafter that asks everyone about the root, and drafts nothing."""

    prefix_caches = ()

    def __init__(self, models: dict[str, Any]) -> None:
        self.models, self.replies, self.lookups = models, {}, {}

    def prefill(self, sequences: Sequence[SequenceState], company: int) -> None:
        pass

    def draft(self, sequences: Sequence[SequenceState], others: OtherRows) -> dict[SequenceState, DraftTree]:
        roots = {sequence: DraftTree(sequence.tokens[-1]) for sequence in sequences}
        for sequence, root in roots.items():
            given = sequence.request.encoder_input
            lookup = self.lookups.setdefault(sequence, Lookup((), given.tokens if given else ()))
            lookup.begin(sequence.tokens, root)
            self.replies[sequence].evidence.append({"lookup": lookup.evidence(ROOT)})
        for name, model in self.models.items():
            passes = SharedPasses(model.engine)
            rounds = {each: model.begin(each, each.tokens, root, math.inf) for each, root in roots.items()}
            for sequence, round_ in rounds.items():
                passes.start(sequence, round_.expand([ROOT]))
            passes.finish(sequences)
            for sequence, round_ in rounds.items():
                self.replies[sequence].evidence[-1][name] = round_.evidence(ROOT)
        return roots

    def release(self, sequence: SequenceState) -> None:
        for model in self.models.values():
            model.release(sequence)


def record(target: str, threads: int | None) -> list[Reply]:
    drafts, step = TARGETS[target]
    frontends = [
        Frontend(pair) for pair in load_pairs(LoadOptions(target, threads=threads), drafts, Progress())
    ]
    recorder = Recorder(
        {name: each.probe.drafter.model for name, each in zip(drafts, frontends, strict=True)}
    )
    loop, cases = Loop(frontends[0].engine, recorder), read_cases(BUILT_IN)
    for case in [*cases, *read_cases(Path(__file__).with_name("fit_prompts.jsonl"))][::step]:
        for temperature in TEMPERATURES:
            settings = {"max_tokens": MAX_TOKENS, "temperature": temperature, "seed": 0, "thinking": False}
            [job] = frontends[0].prepare(case.prompt, settings)
            request = frontends[0].probe.request(job, raise_error)
            recorder.replies[loop.add(request)] = Reply(list(request.prompt), temperature)
    while loop.scheduler.busy:
        loop.step()
    for sequence, reply in recorder.replies.items():
        reply.tokens = sequence.tokens[len(reply.prompt) :]
    return list(recorder.replies.values())


def raise_error(event: object) -> None:
    if isinstance(event, BaseException):
        raise event


def loss_of(choices: Sequence[Choice]) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    """The mean cross-entropy, with its gradient. The last column stands for a token that nobody suggested."""
    choices = [choice for choice in choices if choice[0]]
    widest, width = max(len(each) for each, _ in choices), len(next(iter(choices[0][0].values())))
    evidence = np.zeros((len(choices), widest + 1, width))
    absent, labels = np.zeros(evidence.shape[:2]), np.zeros(evidence.shape[:2])
    for i, (suggested, token) in enumerate(choices):
        evidence[i, : len(suggested)], absent[i, len(suggested) : widest] = list(suggested.values()), -np.inf
        labels[i, list(suggested).index(token) if token in suggested else widest] = 1

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds = evidence @ weights + absent
        logs = odds - np.logaddexp.reduce(odds, 1, keepdims=True)
        return -logs[labels == 1].mean(), np.einsum("ij,ijk->k", np.exp(logs) - labels, evidence) / len(odds)

    return loss


def fit(title: str, pairs: dict[str, list[Choice]], current: Sequence[float]) -> list[float]:
    losses = {name: loss_of(choices) for name, choices in pairs.items()}

    def best(names: Sequence[str]) -> np.ndarray:
        def total(weights: np.ndarray) -> tuple[float, np.ndarray]:
            values, gradients = zip(*(losses[name](weights) for name in names), strict=True)
            return np.mean(values) + RIDGE * weights @ weights, np.mean(gradients, 0) + 2 * RIDGE * weights

        return minimize(total, np.zeros(len(current)), jac=True).x

    weights = best(list(pairs))
    print(f"# {title}: tokens; loss with the table's weights, with these, and fitted to the other pairs")
    for name, loss in losses.items():
        found = (np.array(current), weights, best([other for other in pairs if other != name]))
        print(f"#   {name}: {len(pairs[name])}; {', '.join(f'{loss(each)[0]:.3f}' for each in found)}")
    return weights.round(2).tolist()


def hit_rates(pairs: dict[str, list[Choice]]) -> tuple[float, ...]:
    def rates(choices: list[Choice]) -> list[float]:
        ranked = [(sorted(each, key=lambda token: -each[token].gap), token) for each, token in choices]
        return [np.mean([order[rank : rank + 1] == [token] for order, token in ranked]) for rank in range(3)]

    return tuple(np.mean([rates(choices) for choices in pairs.values()], 0).round(2).tolist())


def joint(lookup: dict[int, float], model: dict[int, float]) -> dict[int, Sequence[float]]:
    """The weights are AGREED's, DISPUTED's, and one near 1 for the draft model's other tokens."""
    none = (0.0,) * len(JointEvidence._fields)
    return {token: (*none, *none, odds) for token, odds in model.items()} | {
        token: (*JointEvidence(odds, model[token]), *none, 0.0)
        if token in model
        else (*none, *JointEvidence(odds, 0.0), 0.0)
        for token, odds in lookup.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    choices: dict[tuple[str, str], list[Choice]] = {}
    for target, (drafts, _) in TARGETS.items():
        if not (path := arguments.folder / f"{Path(target).name}.pickle").exists():
            path.write_bytes(pickle.dumps(record(target, arguments.threads)))
        replies = pickle.loads(path.read_bytes())
        for draft in ("lookup", *drafts):
            choices[Path(target).name, draft] = [
                (evidence[draft], token)
                for reply in replies
                for evidence, token in zip(reply.evidence, reply.tokens[1:], strict=False)
            ]

    table, odds = {}, {}
    for name, drafts in {"LOOKUP": {"lookup"}, "SEPARATE_MODEL": None, "SELF_DRAFT": {COPY}}.items():
        keys = [key for key in choices if (key[1] in drafts if drafts else key[1] not in ("lookup", COPY))]
        pairs, current = {" by ".join(key): choices[key] for key in keys}, getattr(priors, name)
        table[name] = type(current)(*fit(name, pairs, current))
        if name != "LOOKUP":
            table[f"{name}_HIT_RATES"] = hit_rates(pairs)
        for key in keys:
            odds[key] = [
                {token: log_odds(table[name], it) for token, it in each.items()} for each, _ in choices[key]
            ]
    both = {
        " by ".join(key): [
            (joint(lookup, model), token)
            for lookup, model, (_, token) in zip(odds[key[0], "lookup"], odds[key], choices[key], strict=True)
            if lookup and model
        ]
        for key in choices
        if key[1] != "lookup"
    }
    weights = fit("AGREED and DISPUTED", both, [*priors.AGREED, *priors.DISPUTED, 1.0])
    table |= {"AGREED": JointEvidence(*weights[:3]), "DISPUTED": JointEvidence(*weights[3:6])}
    print(
        *(f"{name} = {value}" for name, value in table.items()), f"# the model alone: {weights[6]}", sep="\n"
    )


if __name__ == "__main__":
    main()
