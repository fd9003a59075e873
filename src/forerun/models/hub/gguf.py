"""From a path, or a folder or repository with a tag, to a GGUF file on the disk."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from forerun.errors import ForerunError, needs_extra
from forerun.models.gguf.configs import require_known
from forerun.models.gguf.naming import MAGIC, SUFFIX, choose
from forerun.models.hub import is_path
from forerun.models.hub.cache import cached_snapshot
from forerun.models.hub.failures import explained
from forerun.models.hub.remote import announce_download, first_bytes, list_sizes, no_bar
from forerun.models.weights import files_in

_PEEKED_BYTES = 4096


def names_gguf(model: str | os.PathLike[str]) -> bool:
    path = os.path.expanduser(model)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return False
    if path.lower().endswith(SUFFIX):
        return True
    if not os.path.isfile(path):  # noqa: PTH113
        return ":" in path
    try:
        with Path(path).open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return True  # reading its header will say why it cannot be opened


def locate_gguf(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    announce: Callable[[str], None] = lambda message: None,
) -> Path:
    """Any other parts lie beside the file. Only what the cache lacks is downloaded."""
    name, path = os.fspath(model), os.path.expanduser(model)  # noqa: PTH111
    with needs_extra("gguf", name):
        import gguf  # noqa: F401
    repo, _, tag = path.rpartition(":")
    is_file = os.path.isfile(path)  # noqa: PTH113
    if is_file or os.path.isdir(repo):  # noqa: PTH112
        if revision is not None:
            raise ForerunError(f"{name} is on the disk, which has no revisions; leave the revision out.")
        return Path(path) if is_file else Path(repo, choose(repo, tag, files_in(Path(repo)))[0])
    if not repo or not isinstance(model, str) or is_path(repo):
        raise ForerunError(f"There is no file {name!r}; check the path, or give owner/model:Q4_K_M.")
    revision = revision or "main"
    return _find_cached(repo, tag, revision) or _download(repo, tag, revision, announce)


def _find_cached(name: str, tag: str, revision: str) -> Path | None:
    if snapshot := cached_snapshot(name, revision):
        folder = snapshot.folder
        # The repository may have gained the tag since it was listed.
        with suppress(ForerunError):
            parts = [folder / file for file in choose(name, tag, snapshot.listed or files_in(folder))]
            if all(part.is_file() for part in parts):
                return parts[0]
    return None


def _download(name: str, tag: str, revision: str, announce: Callable[[str], None]) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    from forerun.models.gguf.header import peek_architecture

    with explained(name, revision):
        sizes = list_sizes(name, revision)
        parts = choose(name, tag, sizes)
        if architecture := peek_architecture(first_bytes(name, revision, parts[0], _PEEKED_BYTES)):
            require_known(architecture, f"{name}:{tag}")
        # This fetches no file, but caches the listing and the commit that the revision names.
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=[], tqdm_class=no_bar()))
        folder.mkdir(parents=True, exist_ok=True)
        announce_download(f"{name}:{tag}", folder, {file: sizes[file] for file in parts}, announce)
        for file in parts:
            hf_hub_download(name, file, revision=folder.name)
    return folder / parts[0]
