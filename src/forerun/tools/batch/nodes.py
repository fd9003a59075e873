"""Which of a cluster's nodes get actors, and whether they would all give the same tokens."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from forerun.errors import ForerunError
from forerun.tools.batch.lines import digest


@dataclass(frozen=True)
class Node:
    name: str
    code: str  # a digest, since two checkouts may share a version


def this_node() -> Node:
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[2].rglob("*.py")))
    return Node(socket.gethostname(), digest(code))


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


def check_nodes(nodes: Sequence[Node]) -> None:
    """Before any line is answered. Their CPUs may differ, since every instruction set gives the same bits."""
    own = this_node()
    for node in nodes:
        if node.code != own.code:
            raise ForerunError(f"The Ray node {node.name} has another Forerun; install this one there.")
