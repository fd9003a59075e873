"""From an adapter's name to a folder that holds its files."""

import os
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from forerun.errors import ForerunError
from forerun.models.adapter.config import ADAPTER_CONFIG, read_adapter_config
from forerun.models.adapter.files import ADAPTER_WEIGHTS
from forerun.models.checkpoint import CONFIG_FILE, GENERATION_CONFIG_FILE
from forerun.models.hub import is_path
from forerun.models.hub.cache import Snapshot, cached_snapshot
from forerun.models.hub.failures import UnreachableError
from forerun.models.hub.files import transformers_files
from forerun.models.hub.mending import download_or_earlier
from forerun.models.hub.remote import list_repository
from forerun.models.weights import files_in


def locate_adapter(
    adapter: str | os.PathLike[str], revision: str | None, announce: Callable[[str], None]
) -> Path:
    name = os.fspath(adapter)
    if os.path.isdir(path := os.path.expanduser(name)):  # noqa: PTH111, PTH112
        _needed(name, files_in(Path(path)))
        return Path(path)
    if not isinstance(adapter, str) or is_path(name) or os.path.exists(path):  # noqa: PTH110
        raise ForerunError(f"The adapter {name!r} is no folder; give the one that holds {ADAPTER_CONFIG}.")
    revision = revision or "main"
    snapshot = cached_snapshot(name, revision)
    if snapshot and _whole(snapshot):
        return snapshot.folder
    download = partial(_download, name, revision, announce)
    try:
        return download_or_earlier(name, revision, download, _whole, announce)
    except UnreachableError as error:
        if snapshot is None or snapshot.listed or not _is_adapter(files_in(snapshot.folder)):
            raise
        raise ForerunError(
            f"{error} If the adapter brings no tokenizer or chat template, give the folder {snapshot.folder}."
        ) from error


def _whole(snapshot: Snapshot) -> Path | None:
    """peft fetches no listing, and none of the tokenizer's files."""
    present = files_in(snapshot.folder)
    offered = snapshot.listed or (present if "tokenizer_config.json" in present else ())
    whole = _is_adapter(offered) and set(_needed(snapshot.name, offered)) <= set(present)
    return snapshot.folder if whole else None


def _download(name: str, revision: str, announce: Callable[[str], None]) -> Path:
    repository = list_repository(name, revision)
    needed = _needed(name, repository.sizes)
    repository.remember(revision)
    repository.fetch([ADAPTER_CONFIG])
    read_adapter_config(repository.folder)
    announce(repository.notice(name, needed))
    repository.fetch(needed[:-1])
    repository.fetch(needed[-1:], bar=True)
    return repository.folder


def tokenizer_files(offered: Collection[str]) -> list[str]:
    small = transformers_files(with_code=False).small_files(offered)
    return [file for file in small if file not in (CONFIG_FILE, GENERATION_CONFIG_FILE)]


def _is_adapter(offered: Collection[str]) -> bool:
    return ADAPTER_CONFIG in offered and any(file in offered for file in ADAPTER_WEIGHTS)


def _needed(name: str, offered: Collection[str]) -> list[str]:
    """The weights come last."""
    if not _is_adapter(offered):
        lacking = ADAPTER_WEIGHTS[0] if ADAPTER_CONFIG in offered else ADAPTER_CONFIG
        raise ForerunError(f"{name} has no {lacking}; give a LoRA adapter as peft saves it.")
    return [
        ADAPTER_CONFIG,
        *tokenizer_files(offered),
        next(file for file in ADAPTER_WEIGHTS if file in offered),
    ]
