"""The order in which a grammar's rules build on each other."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter


def without_recursion(uses: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """The rules that reach no recursion, each after those that it uses."""
    order = TopologicalSorter(uses)
    with suppress(CycleError):  # It still gives all that no cycle blocks.
        order.prepare()
    while ready := order.get_ready():
        yield from ready
        order.done(*ready)
