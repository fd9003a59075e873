"""Ray is optional, and reads its own settings when it is imported."""

import os
from importlib import import_module

from forerun.errors import ForerunError, needs_extra

LOCAL = "local"


def import_ray(address: str) -> None:
    if address.startswith(("ray://", "http://", "https://")):
        raise ForerunError(f"Ray Data cannot run through {address}; start on a node, with --ray HOST:PORT.")
    if address == LOCAL:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this keeps it on loopback
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # or its C++ side writes to the terminal
    with needs_extra("ray", "--ray"):
        import_module("forerun.tools.batch.cluster")
