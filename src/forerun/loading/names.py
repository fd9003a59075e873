"""Each name that a user gives may leave out the owner of a cached model. Names in files may not."""

from dataclasses import replace
from typing import TypeVar

from forerun.loading.drafters import names_model
from forerun.loading.progress import Progress
from forerun.models.hub.owners import with_owner
from forerun.settings.load import LoadOptions

_Options = TypeVar("_Options", bound=LoadOptions)
_Draft = TypeVar("_Draft")


def with_owners(options: _Options, progress: Progress) -> _Options:
    model, adapter = with_owner(options.model, progress.say), with_owner(options.adapter, progress.say)
    return replace(options, model=model, adapter=adapter)


def draft_with_owner(draft: _Draft, progress: Progress) -> _Draft | str:
    return with_owner(draft, progress.say) if names_model(draft) else draft
