"""Which of a cluster's nodes get actors, and whether they would all give the same tokens."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from forerun.engines.cpu import _native
from forerun.errors import ForerunError
from forerun.tools.batch.identity import Target
from forerun.tools.batch.lines import digest


@dataclass(frozen=True)
class Node:
    name: str
    code: str  # a digest, since two checkouts may share a version
    instruction_sets: list[str]  # the best first


def this_node() -> Node:
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[2].rglob("*.py")))
    return Node(socket.gethostname(), digest(code), _native.instruction_sets())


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


def check_nodes(nodes: Sequence[Node], target: Target) -> None:
    """Before any line is answered, since the output cannot be resumed with other kernels."""
    own = this_node()
    common = [name for name in own.instruction_sets if all(name in each.instruction_sets for each in nodes)]
    for node in nodes:
        if node.code != own.code:
            raise ForerunError(f"The Ray node {node.name} has another Forerun; install this one there.")
        if target.instruction_set not in (None, *node.instruction_sets):
            raise ForerunError(
                f"The Ray node {node.name} cannot run the {target.instruction_set} kernels; "
                f"set FORERUN_ISA={common[0]}, the best that all nodes have."
            )
