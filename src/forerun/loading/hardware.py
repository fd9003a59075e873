"""The threads and the GPU that a target shares with its drafters."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from forerun.engines.cpu import _native
from forerun.engines.cpu.machine import start_machine
from forerun.errors import needs_extra
from forerun.settings.load import LoadOptions

if TYPE_CHECKING:
    from forerun.engines.cuda.device import Device


@dataclass(frozen=True)
class Hardware:
    machine: _native.Machine
    gpu: "Device | None"


def open_hardware(options: LoadOptions) -> Hardware:
    gpu = None
    if options.engine == "cuda":
        with needs_extra("cuda", "engine='cuda'"):
            from forerun.engines.cuda.device import open_device
        gpu = open_device()
    return Hardware(start_machine(options.threads), gpu)
