"""A call's `logits_processors` and `stop_when`, which may have state."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from forerun.decoding.user_processors import UserProcessor
from forerun.frontend.job import Job


def in_turns(jobs: Sequence[Job]) -> Sequence[Job]:
    """Replies that share a function run one by one. In a batch, timing would order its calls."""
    owners: dict[int, int] = {}
    for index, job in enumerate(jobs):
        for function in (*job.options.logits_processors, job.options.stop_when):
            # A method's state is its object's.
            state = getattr(function, "__self__", function)
            if function is not None and owners.setdefault(id(state), index) != index:
                return [replace(job, after=place - 1 if place else None) for place, job in enumerate(jobs)]
    return jobs


def on_arrays(processor: UserProcessor) -> UserProcessor:
    """The classes of transformers, and those derived from them, take batches of tensors."""
    if not any(base.__module__.startswith("transformers.") for base in type(processor).__mro__):
        return processor
    from forerun.engines.transformers.processors import call_on_tensors

    return partial(call_on_tensors, processor)
