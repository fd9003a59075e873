"""The command's side of a job on Ray. It starts Ray's driver in a process of its own.

When Ray loses its head or the driver's node, it ends the driver at once with status 1. From the command
itself, that status would say that every line has a record.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Pipe
from typing import Any

from forerun.errors import ForerunError, needs_extra
from forerun.tools.batch.answering import Answered
from forerun.tools.batch.asking import Defaults
from forerun.tools.batch.identity import Target
from forerun.tools.batch.source import Source

LOCAL = "local"
_SECONDS_TO_END = 30


@dataclass(frozen=True)
class RayJob:
    address: str
    source: Source
    left: Sequence[int]  # the indices of the lines to answer
    defaults: Defaults
    loading: Mapping[str, Any]
    target: Target
    context: int | None  # the least that an actor may have


def require_ray(address: str) -> None:
    """Ray is optional, and reads its own settings from the environment, which the driver inherits."""
    if address.startswith(("ray://", "http://", "https://")):
        raise ForerunError(f"Ray Data cannot run through {address}; start on a node, with --ray HOST:PORT.")
    if address == LOCAL:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this keeps it on loopback
    with needs_extra("ray", "--ray"):
        import ray  # noqa: F401


def answer_on_ray(job: RayJob, say: Callable[[str], None]) -> Generator[Answered]:
    """The records of the job's lines, in order. Closing it ends the driver."""
    ours, theirs = Pipe()
    with theirs:
        driver = subprocess.Popen(
            [sys.executable, "-P", "-m", "forerun.tools.batch.driver", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    try:
        ours.send(job)
        while (message := ours.recv()) is not None:
            if isinstance(message, ForerunError):
                raise message
            if isinstance(message, str):
                say(message)
            else:
                yield message
    except (EOFError, OSError) as error:
        raise ForerunError(
            "Ray's driver has died, as it does when the cluster loses its head or this node; "
            "see Ray's logs, and run the command again."
        ) from error
    finally:
        ours.close()
        with suppress(subprocess.TimeoutExpired):
            driver.wait(_SECONDS_TO_END)
        driver.kill()
        driver.wait()
