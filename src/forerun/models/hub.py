"""From a model's name to a folder that holds its files."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase as fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError
from forerun.models.checkpoint import CONFIG_FILE, GENERATION_CONFIG_FILE
from forerun.models.gguf.naming import tags
from forerun.models.weights import (
    INDEX_FILE,
    PICKLED_FILES,
    SINGLE_FILE,
    files_in,
    no_weights_error,
    read_index,
)


@dataclass(frozen=True)
class Files:
    """What an engine needs of a repository. The patterns match only files at its top."""

    small: tuple[str, ...]
    essential: tuple[str, ...]  # patterns that must each match, where a cache has no listing to go by
    weights: tuple[tuple[str, str], ...] = ((SINGLE_FILE, INDEX_FILE),)  # one file or an index, best first

    def small_files(self, offered: Iterable[str]) -> list[str]:
        return [file for file in offered if "/" not in file and any(map(partial(fnmatch, file), self.small))]

    def first_weights(self, offered: Container[str]) -> str | None:
        return next((file for pair in self.weights for file in pair if file in offered), None)


_NATIVE = Files(
    (
        CONFIG_FILE,
        GENERATION_CONFIG_FILE,
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "chat_template.json",
        "processor_config.json",
    ),
    essential=(CONFIG_FILE, "tokenizer.json", "tokenizer_config.json"),
)


def transformers_files(with_code: bool) -> Files:
    tokenizers = "added_tokens.json", "vocab*", "merges.txt", "*.model", "*.spm", "*.tiktoken"
    return Files(
        (*_NATIVE.small, *tokenizers, *["*.py"] * with_code),
        essential=(CONFIG_FILE, "tokenizer*"),
        weights=(*_NATIVE.weights, PICKLED_FILES),
    )


def locate(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    announce: Callable[[str], None] = lambda message: None,
    vet: Callable[[Path], None] = lambda folder: None,
    files: Files = _NATIVE,
) -> Path:
    """Return the folder that `model` names, downloading from Hugging Face only what the cache lacks.

    Before a download, `vet` gets a folder that holds config.json and may raise to refuse the model.
    Then `announce` gets one line with the size of what is left to fetch.
    """
    name = os.fspath(model)
    # Unlike pathlib, os.path neither raises on "~nobody" or an overlong name, nor reads "" as ".".
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        if revision is not None:
            raise ForerunError(f"{path} is a folder, which has no revisions; leave the revision out.")
        if files.first_weights(present := files_in(Path(path))) is None and tags(present):
            raise no_weights_error(path, present)
        return Path(path)
    if os.path.exists(path):  # noqa: PTH110
        raise ForerunError(f"{path} is a file, but not a GGUF one; give the folder that holds the model.")
    if not isinstance(model, str) or is_path(name):
        raise ForerunError(f"There is no folder {name!r}; check the path, or give a Hugging Face name.")
    revision = revision or "main"
    return _find_cached(name, revision, vet, files) or _download(name, revision, announce, vet, files)


def is_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.endswith("/")


def cached_snapshot(name: str, revision: str) -> tuple[Path, list[str] | None] | None:
    """Its folder, and the repository's files if the cache has their listing."""
    # The cache's layout is read here because importing the hub's own look-up brings in its whole
    # HTTP client, which would add half a second to every start.
    from huggingface_hub import constants

    if "--" in name:  # No valid name has the cache's own separator.
        return None
    repository = Path(constants.HF_HUB_CACHE).expanduser() / "--".join(["models", *name.split("/")])
    try:
        reference = repository / "refs" / revision
        commit = reference.read_text() if reference.is_file() else revision
        folder = repository / "snapshots" / commit
        listing = repository / "trees" / f"{commit}.json"
        listed = list(json.loads(listing.read_bytes())["files"]) if os.access(listing, os.R_OK) else None
        return (folder, listed) if folder.is_dir() and os.access(folder, os.R_OK | os.X_OK) else None
    except (OSError, ValueError):
        return None


def _find_cached(name: str, revision: str, vet: Callable[[Path], None], files: Files) -> Path | None:
    """Return the cached snapshot, if it lacks nothing."""
    if (snapshot := cached_snapshot(name, revision)) is None:
        return None
    folder, listed = snapshot
    present = {file.name for file in folder.iterdir() if file.is_file()}
    # Only the repository's listing tells a missing chat template from one that never existed.
    # Caches that transformers filled file by file have none.
    known, offered = listed is not None, listed or present
    first = files.first_weights(offered)
    if first in present and (
        known or all(any(fnmatch(file, each) for file in present) for each in files.essential)
    ):
        needed = files.small_files(offered) + _weight_files(folder, first)
        if all((folder / file).is_file() for file in needed):
            return folder
    # A model that is another engine's must not go to the network for this one's files.
    if CONFIG_FILE in present:
        vet(folder)
    return None


def _download(
    name: str, revision: str, announce: Callable[[str], None], vet: Callable[[Path], None], files: Files
) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    with explained(name, revision):
        sizes, first = _list_files(name, revision, files)
        folder = Path(hf_hub_download(name, CONFIG_FILE, revision=revision, tqdm_class=no_bar())).parent
        commit = folder.name  # A branch may move while the files arrive.
        vet(folder)
        if first.endswith(".json"):
            hf_hub_download(name, first, revision=commit, tqdm_class=no_bar())
        small, weights = files.small_files(sizes), _weight_files(folder, first)
        if absent := [file for file in weights if file not in sizes]:
            raise ForerunError(f"{name} lacks the shard {absent[0]} that its index names; use another model.")
        announce_download(name, folder, {file: sizes[file] for file in small + weights}, announce)
        # This call also caches the listing. Its threads outlast Ctrl-C, so the weights go without them.
        snapshot_download(name, revision=commit, allow_patterns=small, tqdm_class=no_bar())
        for file in weights:
            hf_hub_download(name, file, revision=commit)
    return folder


def no_bar() -> Any:
    """The hub draws its count of files even where stderr is no terminal, and small files need no bar."""
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    return partial(tqdm, disable=True)


def announce_download(
    name: str, folder: Path, sizes: Mapping[str, int], announce: Callable[[str], None]
) -> None:
    """Of those files that the folder lacks, provided that the disk has room for them."""
    size = sum(size for file, size in sizes.items() if not (folder / file).is_file())
    if size > (free := shutil.disk_usage(folder).free):
        raise ForerunError(
            f"{name} needs {_format_size(size)}, but the disk has {_format_size(free)} free; "
            "make room, or set HF_HOME to a folder on another disk."
        )
    announce(f"Downloading {name} ({_format_size(size)})")


def list_sizes(name: str, revision: str) -> dict[str, int]:
    from huggingface_hub import HfApi, RepoFile, constants

    api = HfApi()
    # Without a network this request fails at once, where the listing would retry for over 20 seconds.
    commit = api.model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
    entries = api.list_repo_tree(name, revision=commit, recursive=True)
    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def _list_files(name: str, revision: str, files: Files) -> tuple[dict[str, int], str]:
    """Each file's size, and the weights' file or index, provided that they make up a model."""
    sizes = list_sizes(name, revision)
    if (first := files.first_weights(sizes)) is None:
        raise no_weights_error(name, list(sizes))
    if CONFIG_FILE not in sizes:
        raise ForerunError(f"{name} has no {CONFIG_FILE}; use a whole model as transformers saves it.")
    if "tekken.json" in sizes and "tokenizer.json" not in sizes:
        raise ForerunError(
            f"{name} has only Mistral's own tokenizer; use a copy of it with a tokenizer.json."
        )
    return sizes, first


def _weight_files(folder: Path, first: str) -> list[str]:
    return sorted(set(read_index(folder, first).values())) if first.endswith(".json") else [first]


def _format_size(size: int) -> str:
    if size >= 999.5e6:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 999.5e3 else f"{size / 1e3:.0f} kB"


@contextmanager
def explained(name: str, revision: str) -> Iterator[None]:
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        yield
    except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
        raise ForerunError(_explain(error, name, revision)) from error


def _explain(error: BaseException, name: str, revision: str) -> str:
    """Turn a failure of the hub's client into one line with the cause and the way out."""
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    if isinstance(error, errors.LocalEntryNotFoundError):  # A wrapper around whatever stopped a request.
        error = error.__cause__ or error
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    match error:
        case errors.HFValidationError():
            return f"{name!r} is neither a folder nor a well-formed name; give a path or owner/model."
        case errors.GatedRepoError():
            return f"{name} is gated; ask for access at https://huggingface.co/{name}, then {log_in}."
        case errors.RepositoryNotFoundError():
            return (
                f"{name} is neither a folder nor a model on Hugging Face; "
                f"check the spelling or, if it is private, {log_in}."
            )
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {revision!r}; give one of its branches, tags or commits."
        case errors.HfHubHTTPError() if (status := error.response.status_code) in (401, 403):
            return f"Hugging Face refused access to {name} (HTTP {status}); check the name, then {log_in}."
        case errors.OfflineModeIsEnabled():
            return f"{name} is not fully cached and offline mode is on; unset HF_HUB_OFFLINE to download it."
        case httpx.TransportError():
            return (
                f"{name} is not fully cached and Hugging Face cannot be reached ({detail}); "
                "check the network, or give a folder."
            )
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"The disk is too full for {name}; make room, or set HF_HOME to a folder on another disk."
        case OSError(errno=errno.EACCES | errno.EROFS | errno.ENOTDIR):
            return f"Cannot write to {constants.HF_HUB_CACHE}; set HF_HOME to a folder that you can write to."
        case _:
            return f"Could not download {name} ({detail}); try again later, or give a folder."
