"""The cuda engine, which is imported only for those who ask for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forerun.decoding.engine import Engine
from forerun.errors import needs_extra
from forerun.models.graph import Graph

if TYPE_CHECKING:
    from forerun.engines.cuda.device import Device


@dataclass(frozen=True)
class Gpu:
    device: "Device"

    def has_room(self, drafter: Graph) -> bool:
        from forerun.engines.cuda.loading import weight_bytes

        return 2 * weight_bytes(drafter) <= self.device.free_memory()

    def start(
        self, graph: Graph, task: Callable[[int], Callable[[int], None]], drafts: bool
    ) -> tuple[Engine, str]:
        """Also what runs it. `task` takes the bytes to load, and its result hears of each part."""
        from forerun.engines.cuda.loading import start_engine, weight_bytes

        engine = start_engine(graph, self.device, task(weight_bytes(graph)), drafts=drafts)
        precision = str(self.device.precision(graph)).removeprefix("torch.")
        return engine, f"{precision} on the {self.device.name}, 1 thread"


def find_gpu() -> Gpu:
    with needs_extra("cuda", "engine='cuda'"):
        from forerun.engines.cuda.device import open_device
    return Gpu(open_device())
