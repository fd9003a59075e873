"""The command's side of a job on Ray. It starts Ray's driver in a process of its own.

When Ray loses its head or the driver's node, it ends the driver at once with status 1. From the command
itself, that status would say that every line has a record.
"""

import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Pipe
from typing import Any

from forerun.errors import ForerunError, needs_extra
from forerun.tools.batch.answering import Answered
from forerun.tools.batch.asking import Defaults
from forerun.tools.batch.identity import Target
from forerun.tools.batch.source import Source

LOCAL = "local"
_SECONDS_TO_END = 30
_MAX_LOSSES = 4


@dataclass(frozen=True)
class RayJob:
    address: str
    source: Source
    left: Sequence[int]  # the indices of the lines to answer
    defaults: Defaults
    loading: Mapping[str, Any]
    target: Target
    context: int | None  # the least that an actor may have


@dataclass(frozen=True)
class Lost:
    """The driver's word that a node with actors has left the cluster."""

    node: str


def require_ray(address: str) -> None:
    """Ray is optional, and reads its own settings from the environment, which the driver inherits."""
    if address.startswith(("ray://", "http://", "https://")):
        raise ForerunError(f"Ray Data cannot run through {address}; start on a node, with --ray HOST:PORT.")
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a call after the shutdown would start another cluster
    if address == LOCAL:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this keeps it on loopback
    with needs_extra("ray", "--ray"):
        import ray  # noqa: F401


def answer_on_ray(job: RayJob, say: Callable[[str], None]) -> Generator[Answered]:
    """The records of the job's lines, in order. Closing it ends the driver.

    Ray Data leaves a lost node's lines with its actor, which waits for a CPU until all other lines are done.
    Nothing could be written meanwhile, so a new driver takes the rest to the nodes that are left.
    """
    shares: Counter[str] = Counter()
    losses = 0  # since the last record
    while job.left:
        given = 0
        with closing(_from_a_driver(job)) as messages:
            for message in messages:
                if isinstance(message, str):
                    say(message)
                elif isinstance(message, Lost):
                    if (losses := losses + 1) == _MAX_LOSSES:
                        raise ForerunError(
                            f"Ray has lost {losses} nodes in a row with no line answered; "
                            "check the nodes' memory, and run the command again."
                        )
                    say(f"The Ray node {message.node} has left, so the others take over its lines.")
                    break
                else:
                    given, losses = given + len(message.records), 0
                    shares[message.node] += len(message.records)
                    yield message
            else:
                break
        job = replace(job, left=job.left[given:])
    for node, count in sorted(shares.items()) if job.address != LOCAL else ():
        say(f"The Ray node {node} answered {count} of the lines.")


def _from_a_driver(job: RayJob) -> Generator[str | Lost | Answered]:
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
