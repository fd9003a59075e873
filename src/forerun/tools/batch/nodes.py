"""Which of a cluster's nodes get actors, what those load, and whether they would all give the same tokens."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError
from forerun.loading.drafters import DRAFT_WORDS, NGRAM_PREFIXES
from forerun.loading.fingerprints import release_digest


def share_out(cpus: Mapping[str, int], threads: int | None) -> tuple[int, dict[str, int]]:
    """An actor's CPUs, and each node's actors. Few are best, as a node's models share its bandwidth."""
    threads = threads or min((count for count in cpus.values() if count), default=1)
    places = {node: count // threads for node, count in cpus.items() if count >= threads}
    if not places:
        raise ForerunError(
            f"An actor needs {threads} CPUs, and the largest Ray node has {max(cpus.values())}; "
            "lower --threads, or add a node."
        )
    return threads, places


def check_nodes(digests: Mapping[str, str]) -> None:
    """Before any line is answered. Their CPUs may differ, since every instruction set gives the same bits."""
    own = release_digest()
    for node, code in digests.items():
        if code != own:
            raise ForerunError(f"The Ray node {node} has another Forerun; install this one there.")


def with_absolute_paths(loading: Mapping[str, Any]) -> dict[str, Any]:
    """A worker starts in another folder."""
    paths = {name: _absolute(loading[name]) for name in ("model", "draft", "adapter") if loading[name]}
    if loading["kv_cache_dir"] is not None:  # which need not exist yet
        paths["kv_cache_dir"] = str(Path(loading["kv_cache_dir"]).expanduser().absolute())
    return {**loading, **paths}


def _absolute(name: str) -> str:
    if name in DRAFT_WORDS:
        return name
    kind = next((kind for kind in NGRAM_PREFIXES if name.startswith(kind)), "")
    path = Path(os.path.expanduser(name.removeprefix(kind)))  # noqa: PTH111
    before = str(path).rpartition(":")[0]  # a GGUF file's tag, or a function's name
    return f"{kind}{path.absolute()}" if path.exists() or (before and Path(before).exists()) else name
