"""A load as far as its downloads."""

from dataclasses import replace

from forerun.loading.drafters import AutoDraft, DraftModel, fetch_auto, find_draft
from forerun.loading.graph_model import GraphModel
from forerun.loading.hardware import open_hardware
from forerun.loading.heads import FoundHead
from forerun.loading.load import find_checked
from forerun.loading.progress import Progress
from forerun.settings.load import LoadOptions


def pull_pair(options: LoadOptions, draft: str, progress: Progress) -> str | None:
    """Gives the drafter's name, if that has files of its own."""
    hardware = open_hardware(options)
    target = find_checked(options, hardware, progress)
    if not isinstance(target, GraphModel):
        hardware = replace(hardware, gpu=None)
    found = find_draft(draft, target, options, hardware, progress)
    if isinstance(found, AutoDraft):
        choice = fetch_auto(found, hardware, progress)
        return choice.name if choice and choice.has_files else None
    return draft if isinstance(found, DraftModel | FoundHead) and draft != "quantized" else None
