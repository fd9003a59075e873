"""What each entry of the cache is, and how a load would run it. It needs no network, and no torch."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from forerun.errors import ForerunError, HeadError
from forerun.loading.drafters import AutoChoice, auto_choices
from forerun.loading.outline import Outline
from forerun.models.adapter.config import ADAPTER_CONFIG, read_adapter_config
from forerun.models.checkpoint import CONFIG_FILE
from forerun.models.gguf.naming import part_names
from forerun.models.hub.cache import Snapshot
from forerun.models.hub.entries import Entry
from forerun.models.hub.files import first_weights, transformers_files

# Only transformers knows which models it runs, and importing it takes seconds.
_WRITES_TEXT = re.compile("CausalLM|Generation|LMHead|Seq2Seq|MarianMT")


@dataclass(frozen=True)
class Listed:
    entry: Entry
    kind: Literal["model", "head", "adapter", "incomplete", "other"]
    revision: str = "main"
    engine: str | None = None
    drafter: AutoChoice | None = None  # the first that "auto" tries
    base: str | None = None  # an adapter's
    problem: str | None = None

    @property
    def needs(self) -> str | None:
        """The name of what a load of it also takes."""
        return self.drafter.name if self.drafter and self.drafter.has_files else self.base


def describe(entry: Entry) -> Listed:
    """By the first of its revisions that is whole."""
    for snapshot, revision in entry.snapshots():
        try:
            found = _describe(entry, snapshot)
        except HeadError:
            found = Listed(entry, "head")
        except ForerunError as error:
            found = Listed(entry, "other", problem=str(error))
        if found is not None:
            return replace(found, revision=revision)
    return Listed(entry, "other", problem=entry.damage) if entry.damage else Listed(entry, "incomplete")


def _describe(entry: Entry, snapshot: Snapshot) -> Listed | None:
    folder = snapshot.folder
    if entry.gguf is not None:
        if not all((folder / part).is_file() for part in part_names(entry.gguf)):
            return None
        outline = Outline.of_gguf(entry.name, folder / entry.gguf)
    elif (folder / ADAPTER_CONFIG).is_file():
        return Listed(entry, "adapter", base=read_adapter_config(folder).base)
    elif snapshot.has_weights(transformers_files(with_code=False)):
        outline = Outline.of_folder(entry.name, folder)
    else:
        offered = snapshot.listed or [file.name for file in folder.iterdir()]
        is_checkpoint = CONFIG_FILE in offered and (snapshot.listed is None or first_weights(offered))
        return None if is_checkpoint or entry.unfinished or entry.damage else Listed(entry, "other")
    if outline.graph is None and not _WRITES_TEXT.search(str(outline.config.get("architectures", "LMHead"))):
        return Listed(entry, "other")
    drafter = next(auto_choices(outline, folder.name), None)
    return Listed(entry, "model", engine="transformers" if outline.graph is None else "cpu", drafter=drafter)
