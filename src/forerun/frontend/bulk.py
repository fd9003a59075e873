"""A call of many prompts: all are checked before any runs, and no finished reply is lost."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count, zip_longest
from typing import Any

from forerun.errors import ForerunError, blaming, must_be
from forerun.frontend.frontend import Frontend
from forerun.frontend.handle import Handle
from forerun.frontend.job import Job
from forerun.frontend.reply import Reply
from forerun.settings.many import Many
from forerun.text.chat.prompt import Prompt


def prepare_many(frontend: Frontend, prompts: Iterable[Prompt | None], many: Many) -> list[Job]:
    """`n` jobs for each prompt. Each is read as it comes, since a generator may reuse one list."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise ForerunError("generate_many takes a list of prompts; for one prompt, call generate.")
    if many.per_prompt is None:
        frontend.options(many.shared)  # A bad setting is no prompt's fault.
        prepared = frontend.prepare_each(prompts, many.shared, many.n)
    else:
        pairs = _paired(prompts, many.per_prompt)
        prepared = (frontend.prepare(prompt, _over(own, many.shared), many.n) for prompt, own in pairs)
    jobs: list[Job] = []
    for index in count():
        with _keeping({}, ()), blaming(f"prompts[{index}]"):
            if (samples := next(prepared, None)) is None:
                break
        jobs += samples
    return jobs


def _paired(
    prompts: Iterable[Prompt | None], per_prompt: Sequence[object]
) -> Iterator[tuple[Prompt | None, object]]:
    for prompt, own in zip_longest(prompts, per_prompt, fillvalue=...):
        if prompt is ... or own is ...:
            raise ForerunError(
                f"per_prompt has a length of {len(per_prompt)}; pass one entry for each prompt."
            )
        yield prompt, own


def _over(own: object, shared: Mapping[str, object]) -> dict[str, object]:
    if not isinstance(own, Mapping):
        raise must_be("Its entry in per_prompt", own, "a mapping of settings")
    return {**shared, **{name: value for name, value in own.items() if value is not None}}


def run_many(frontend: Frontend, jobs: Sequence[Job], many: Many) -> list[Reply]:
    handle, n = Handle(), many.n
    with _keeping(handle.finished, jobs), _bar(len(jobs), many.progress) as advance, handle:
        frontend.submit(jobs, handle)
        with blaming(lambda: None if handle.at_fault is None else f"prompts[{handle.at_fault // n}]"):
            while not handle.ended:
                advance(len(handle.wait()))
        return handle.replies


@contextmanager
def _keeping(finished: Mapping[int, Reply], jobs: Sequence[Job]) -> Iterator[None]:
    """Whatever ends the call early gets `replies`, with None for each that had not finished."""
    try:
        yield
    except BaseException as error:
        # The exception stays the same object: Python exits with status 130 only for KeyboardInterrupt itself.
        vars(error)["replies"] = replies = [finished.get(index) for index in range(len(jobs))]
        if done := sum(reply is not None for reply in replies):
            error.add_note(
                f"{done} of {len(jobs)} replies had finished. They are in this exception's .replies, "
                "which a notebook has as sys.last_value.replies."
            )
        raise


@contextmanager
def _bar(total: int, shown: bool) -> Iterator[Callable[[int], Any]]:
    if not shown:
        yield lambda finished: None
        return
    from tqdm.auto import tqdm  # which is slow to import

    with tqdm(total=total, unit="reply") as bar:
        yield bar.update
