"""From names to a `Model`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Literal

from forerun.api.drafters import Draft, check_draft, find_draft
from forerun.api.finding import Finder
from forerun.api.found import Progress, Started
from forerun.api.generation_config import checkpoint_defaults
from forerun.api.inputs import inputs_for
from forerun.api.load_options import LoadedModel, LoadOptions, Name
from forerun.api.model import Model
from forerun.api.parts import Parts
from forerun.api.speculation import Guessing, Speculation
from forerun.decoding.loop import Loop
from forerun.decoding.memory import Memory
from forerun.decoding.runner import Runner
from forerun.engines.cpu.host import free_memory
from forerun.errors import ForerunError

_CACHE_SHARE = 0.75  # of the memory that is free once the weights are in


def load(
    model: Name | LoadedModel,
    *,
    draft: Draft = "auto",
    engine: Literal["auto", "cpu", "cuda", "transformers"] = "auto",
    threads: int | None = None,
    context_length: int | None = None,
    revision: str | None = None,
    quantize: Literal["int8", "int4"] | None = None,
    trust_remote_code: bool = False,
    cache_gb: float | None = None,
) -> Model:
    """Load a Hugging Face name, a folder, a GGUF file or a model of transformers.

    "owner/model:Q4_K_M" names a repository's GGUF file. A cached model loads with no network.
    `draft` is "auto" (a small sibling or a quantized copy, and lookup), "lookup", "quantized" (a 4-bit
    copy of the model), "unigram:FILE" or "bigram:FILE" (counts of a text), another model, or a function
    from the token ids so far to guessed ids. Under the default rule it changes only the speed.
    `quantize` rounds the model's own weights, which does change its replies. The engine "cuda" is
    experimental, and "auto" never picks it.
    """
    options = LoadOptions(
        model, engine, threads, context_length, revision, quantize, trust_remote_code, cache_gb
    )
    [parts] = load_parts(options, [draft], Progress())
    return Model(parts)


def load_parts(options: LoadOptions, drafts: Sequence[Draft], progress: Progress) -> list[Parts]:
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
    if target.engine.traits.guesses == "none":
        progress.say(f"{target.name} cannot take a wrong guess back, so it is decoded plainly.")
        return [_wired(target, Guessing("nothing"), finder) for _ in drafts]
    return [_wired(target, start(target), finder) for start in starters]


def _wired(target: Started, guessing: Guessing, finder: Finder) -> Parts:
    speculation, cache_gb = Speculation(target.engine, guessing), finder.options.cache_gb
    free = free_memory if finder.gpu is None else finder.gpu.device.free_memory
    limit = _CACHE_SHARE * free() if cache_gb is None else cache_gb * 1e9
    memory = Memory(int(limit), lru_cache(4096)(speculation.cache_bytes))
    if (longest := memory.longest(target.engine.traits, target.engine.context_length)) < 2:
        raise ForerunError(
            f"{limit / 1e9:.3g} GB hold no request's cache; raise cache_gb, or free some memory."
        )
    if longest < target.engine.context_length:
        finder.progress.say(f"The caches' {limit / 1e9:.3g} GB limit the context to {longest} tokens.")
    drafters = [] if speculation.prefixes is None else [speculation.prefixes]
    return Parts(
        engine=target.engine,
        context_length=longest,
        tokenizer=target.tokenizer,
        inputs=inputs_for(target),
        end_tokens=target.end_tokens,
        defaults=checkpoint_defaults(target.generation_config, target.engine.vocab_size),
        speculation=speculation,
        runner=Runner(Loop(speculation.target, None, memory, drafters), finder.handovers),
        name=target.name,
        run_by=target.run_by,
    )
