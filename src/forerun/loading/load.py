"""From names to a target with its drafter."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from forerun.decoding.memory import Memory
from forerun.engines.cpu.host import free_memory
from forerun.errors import ForerunError
from forerun.loaded import Draft, Pair, Started, kv_cache_bytes
from forerun.loading.drafters import DraftChoice, check_draft, find_draft
from forerun.loading.finding import Finder
from forerun.loading.generation_config import checkpoint_defaults
from forerun.loading.progress import Progress
from forerun.settings.load import LoadOptions

_CACHE_SHARE = 0.75  # of the memory that is free once the weights are in


def load_pairs(options: LoadOptions, drafts: Sequence[DraftChoice], progress: Progress) -> list[Pair]:
    """One target with each of several drafts. They share its engine, so only one may run at a time."""
    for draft in drafts:
        check_draft(draft)
    finder = Finder.open(options, progress)

    # Every file that the user names is found and checked before any weight is read.
    found = finder.find_target()
    if found.graph is None:
        finder = replace(finder, gpu=None)
    starters = [find_draft(draft, finder, options.model, options.revision, found) for draft in drafts]
    target = found.start(None)
    if target.engine.traits.draft_shapes == "none":
        progress.say(f"{target.name} cannot take a wrong guess back, so it is decoded plainly.")
        return [_paired(target, Draft("nothing"), finder) for _ in drafts]
    return [_paired(target, start(target), finder) for start in starters]


def _paired(target: Started, draft: Draft, finder: Finder) -> Pair:
    engine, cache_gb = target.engine, finder.options.cache_gb
    free = free_memory if finder.gpu is None else finder.gpu.device.free_memory
    limit = _CACHE_SHARE * free() if cache_gb is None else cache_gb * 1e9
    memory = Memory(int(limit), partial(kv_cache_bytes, engine, draft))
    if (longest := memory.longest(engine.traits, engine.context_length)) < 2:
        raise ForerunError(
            f"{limit / 1e9:.3g} GB hold no request's cache; raise cache_gb, or free some memory."
        )
    if longest < engine.context_length:
        finder.progress.say(f"The caches' {limit / 1e9:.3g} GB limit the context to {longest} tokens.")
    defaults = checkpoint_defaults(target.generation_config, engine.vocab_size)
    return Pair(target, draft, defaults, memory.limit, longest, finder.handovers)
