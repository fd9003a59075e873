"""A load from start to end: find and check every file, start the target, then start its drafter."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from forerun.decoding.memory import Memory
from forerun.engines.cpu.host import free_memory
from forerun.errors import ForerunError
from forerun.loaded import Draft, Pair, Started, kv_cache_bytes
from forerun.loading.disk import open_disk, require_disk_served
from forerun.loading.drafters import DraftChoice, check_draft, find_draft, start_draft
from forerun.loading.finding import find_model
from forerun.loading.found import DownloadTerms, Found
from forerun.loading.generation_config import checkpoint_defaults, makers_sampling
from forerun.loading.graph_model import GraphModel
from forerun.loading.hardware import Hardware, open_hardware
from forerun.loading.names import draft_with_owner, with_owners
from forerun.loading.progress import Progress
from forerun.loading.room import require_room
from forerun.settings.load import LoadOptions

_KV_CACHE_SHARE = 0.75  # of the memory that is free once the weights are in
_ANY_VOCABULARY = 2**24


def load_pairs(options: LoadOptions, drafts: Sequence[DraftChoice], progress: Progress) -> list[Pair]:
    """One target with each of several drafts. They share its engine, so only one may run at a time."""
    for draft in drafts:
        check_draft(draft)
    options, drafts = with_owners(options, progress), [draft_with_owner(draft, progress) for draft in drafts]
    hardware = open_hardware(options)

    found = find_checked(options, hardware, progress)
    disk = open_disk(options, hardware)
    if not isinstance(found, GraphModel):  # the transformers engine runs on the CPU, and so do its drafters
        hardware = replace(hardware, gpu=None)
    found_drafts = [find_draft(draft, found, options, hardware, progress) for draft in drafts]

    target = found.start(hardware, progress)
    if sampling := makers_sampling(found.config, target.generation_config, target.tokenizer.chat_template):
        target = replace(
            target, generation_config={**target.generation_config, **sampling, "do_sample": True}
        )
        listed = ", ".join(f"{name}={value}" for name, value in sampling.items() if value)
        progress.say(
            f"{target.name} has no sampling settings, and greedy thinking may never end, "
            f"so it samples as its makers advise: {listed}."
        )
    if target.engine.traits.draft_shapes == "none":
        progress.say(f"{target.name} cannot roll back a rejected draft token, so it is decoded plainly.")
        found_drafts = [Draft("nothing") for _ in drafts]

    started = (start_draft(draft, target, hardware, progress) for draft in found_drafts)
    return [
        replace(_pair(target, draft, options.cache_gb, hardware, progress), disk=disk) for draft in started
    ]


def find_checked(options: LoadOptions, hardware: Hardware, progress: Progress) -> Found:
    """The target. What would stop its load on this machine stops it before any download."""

    def check(model: Found) -> None:
        checkpoint_defaults(model.generation_config, _ANY_VOCABULARY)
        require_disk_served(options, model)
        require_room(model, hardware)

    check(found := find_model(options, progress, DownloadTerms(check)))
    return found


def _pair(
    target: Started, draft: Draft, cache_gb: float | None, hardware: Hardware, progress: Progress
) -> Pair:
    engine = target.engine
    free = free_memory if hardware.gpu is None else hardware.gpu.free_memory
    limit = _KV_CACHE_SHARE * free() if cache_gb is None else cache_gb * 1e9
    memory = Memory(int(limit), partial(kv_cache_bytes, engine, draft))
    if (longest := memory.longest(engine.traits, engine.context_length)) < 2:
        raise ForerunError(
            f"{limit / 1e9:.3g} GB hold no request's KV cache; raise cache_gb, or free some memory."
        )
    if longest < Memory().longest(engine.traits, engine.context_length):
        progress.say(f"The KV caches' {limit / 1e9:.3g} GB limit the context to {longest} tokens.")
    defaults = checkpoint_defaults(target.generation_config, engine.vocab_size)
    return Pair(target, draft, defaults, memory.limit, longest)
