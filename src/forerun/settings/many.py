"""The keywords that only `generate_many` has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from forerun.errors import must_be
from forerun.settings.call import Settings
from forerun.settings.checks import whole_number

MAX_SAMPLES = 65_536


class ManySettings(Settings, total=False):
    n: int | None  # the samples of each prompt
    per_prompt: Sequence[Settings | Mapping[str, Any]] | None  # each prompt's own, which overrule the call's
    progress: bool | None


@dataclass(frozen=True)
class Many:
    """`ManySettings`, taken apart and checked as far as no model is needed."""

    shared: Mapping[str, object]
    n: int
    per_prompt: Sequence[object] | None
    progress: bool

    @classmethod
    def of(cls, keywords: Mapping[str, object]) -> Self:
        shared = dict(keywords)
        n, per_prompt, progress = (shared.pop(name, None) for name in ("n", "per_prompt", "progress"))
        if not isinstance(per_prompt, Sequence | None) or isinstance(per_prompt, str):
            raise must_be("per_prompt", per_prompt, "a list with a mapping of settings for each prompt")
        if not isinstance(progress, bool | None):
            raise must_be("progress", progress, "True or False")
        n = 1 if n is None else whole_number("n", n, 1, MAX_SAMPLES)
        return cls(shared, n, per_prompt, bool(progress))
