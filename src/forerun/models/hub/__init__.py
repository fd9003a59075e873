"""From a model's name to a folder that holds its files."""

import math
import os
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from forerun.errors import AdapterError, ForerunError
from forerun.models.adapter.config import ADAPTER_CONFIG
from forerun.models.checkpoint import CONFIG_FILE
from forerun.models.gguf.naming import tags
from forerun.models.hub.cache import Snapshot, cached_snapshot
from forerun.models.hub.files import GRAPH_FILES, Files, first_weights, transformers_files, weight_files
from forerun.models.hub.mending import download_or_earlier
from forerun.models.hub.preview import Offer, offer, previewing
from forerun.models.hub.remote import Repository, list_repository
from forerun.models.weights import files_in, no_weights_error

__all__ = ["is_path", "locate", "transformers_files"]


def locate(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    announce: Callable[[str], None] = lambda message: None,
    vet: Callable[[Path], None] = lambda folder: None,
    preview: Callable[[Path, Offer], None] | None = None,
    files: Files = GRAPH_FILES,
    most_bytes: float = math.inf,
) -> Path:
    """Return the folder that `model` names, downloading from Hugging Face only what the cache lacks.

    Before a download, `vet` gets a folder that holds config.json and may raise to refuse the model.
    So may `preview`, which gets the folder with all small files, and what the weights' headers tell.
    Then `announce` gets one line with the size of what is left to fetch, which may be up to `most_bytes`.
    """
    name = os.fspath(model)
    # Unlike pathlib, os.path neither raises on "~nobody" or an overlong name, nor reads "" as ".".
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        if revision is not None:
            raise ForerunError(f"{path} is a folder, which has no revisions; leave the revision out.")
        _refuse_adapter(path, present := files_in(Path(path)))
        if first_weights(present) is None:
            _refuse_untagged(path, present)
        return Path(path)
    if os.path.exists(path):  # noqa: PTH110
        raise ForerunError(f"{path} is a file, but not a GGUF one; give the folder that holds the model.")
    if not isinstance(model, str) or is_path(name):
        raise ForerunError(f"There is no folder {name!r}; check the path, or give a Hugging Face name.")
    revision = revision or "main"
    if snapshot := cached_snapshot(name, revision):
        _refuse_adapter(name, snapshot.listed or files_in(snapshot.folder))
        has_weights = snapshot.has_weights(files)
        if has_weights and snapshot.is_whole(files):
            return snapshot.folder
        # A model that only another engine can run must not go to the network for this engine's files.
        if (snapshot.folder / CONFIG_FILE).is_file():
            vet(snapshot.folder)
        if has_weights:
            return _complete(snapshot, announce, files)
        _require_known_proportion(snapshot, most_bytes)

    def whole(snapshot: Snapshot) -> Path | None:
        return (
            snapshot.folder
            if snapshot.has_weights(files) and not snapshot.lacking(files, offline=True)
            else None
        )

    download = partial(_download, name, revision, announce, vet, preview, files, most_bytes)
    return download_or_earlier(name, revision, download, whole, announce)


def is_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.endswith("/")


def _refuse_adapter(name: str, files: Container[str]) -> None:
    if ADAPTER_CONFIG not in files:
        return
    if first_weights(files) is None:
        raise AdapterError(f"{name} is an adapter; give its base as the model, and at most one adapter.")
    raise ForerunError(
        f"{name} holds both weights and an adapter, which they may include; put the adapter in a folder of "
        "its own and give the folder with the rest, and if they do not, pass adapter= (--adapter)."
    )


def _refuse_untagged(name: str, files: Iterable[str]) -> None:
    """For a folder or repository that has no weights but GGUF files."""
    if offered := tags(files):
        raise ForerunError(
            f"{name} has only .gguf weights; name one as {name}:TAG, with one of {', '.join(offered)}."
        )


def _complete(snapshot: Snapshot, announce: Callable[[str], None], files: Files) -> Path:
    """Fetches the missing small files from the commit of the cached weights, even if its branch has moved."""
    name, folder = snapshot.name, snapshot.folder
    try:
        repository = list_repository(name, folder.name)
    except ForerunError as error:
        if not (doubts := snapshot.lacking(files, offline=True)):
            return folder
        way_out = "" if snapshot.listed else f" If the repository has no such file, give the folder {folder}."
        raise ForerunError(f"{error} The cache lacks {' and '.join(doubts)}.{way_out}") from error
    missing = [file for file in files.small_files(repository.sizes) if not (folder / file).is_file()]
    if missing:
        announce(repository.notice(name, missing))
        repository.fetch(missing)
    with suppress(ForerunError):  # A read-only cache can do without the listing.
        repository.remember(folder.name)
    return folder


def _require_known_proportion(snapshot: Snapshot, most_bytes: float) -> None:
    """A download that was too large at the last start is turned down with no request."""
    folder, sizes = snapshot.folder, snapshot.listed or {}
    if (first := first_weights(sizes)) and (not first.endswith(".json") or (folder / first).is_file()):
        Repository(snapshot.name, folder.name, sizes).require_proportion(
            weight_files(folder, first), most_bytes
        )


def _download(
    name: str,
    revision: str,
    announce: Callable[[str], None],
    vet: Callable[[Path], None],
    preview: Callable[[Path, Offer], None] | None,
    files: Files,
    most_bytes: float,
) -> Path:
    repository = list_repository(name, revision)
    folder, sizes = repository.folder, repository.sizes
    first = _first_weights(name, sizes)
    repository.remember(revision)
    repository.fetch([CONFIG_FILE])
    vet(folder)
    if not files.reads(first, folder):
        raise no_weights_error(name, list(sizes))
    if first.endswith(".json"):
        repository.fetch([first])
    small, weights = files.small_files(sizes), weight_files(folder, first)
    if absent := [file for file in weights if file not in sizes]:
        raise ForerunError(f"{name} lacks the shard {absent[0]} that its index names; use another model.")
    notice = repository.notice(name, small + weights, most_bytes)
    repository.fetch(small)
    if preview is not None:
        with previewing():
            preview(folder, offer(repository, first, weights))
    announce(notice)
    repository.fetch(weights, bar=True)
    return folder


def _first_weights(name: str, sizes: Mapping[str, int]) -> str:
    """The weights' file or index, provided that the files make up a model."""
    _refuse_adapter(name, sizes)
    if (first := first_weights(sizes)) is None:
        _refuse_untagged(name, sizes)
        raise no_weights_error(name, list(sizes))
    if CONFIG_FILE not in sizes:
        raise ForerunError(f"{name} has no {CONFIG_FILE}; use a whole model as transformers saves it.")
    if "tekken.json" in sizes and "tokenizer.json" not in sizes:
        raise ForerunError(
            f"{name} has only Mistral's own tokenizer; use a copy of it with a tokenizer.json."
        )
    return first
