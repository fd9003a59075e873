"""The same job on Ray Data. Only the command writes, so a task that is run again doubles nothing."""

import pickle
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import ray
import ray.data
from ray.exceptions import ObjectLostError, RayActorError, RayError

from forerun.engines.cpu.host import usable_cores
from forerun.errors import ForerunError, one_line
from forerun.loading.fingerprints import release_digest
from forerun.tools.batch.answering import Answered
from forerun.tools.batch.nodes import check_nodes, share_out, with_absolute_paths
from forerun.tools.batch.ray_job import LOCAL, Lost, RayJob
from forerun.tools.batch.worker import Reader, Worker

# An actor's chunks hold twice the lines that its loop runs, so that a chunk's last line idles nothing.
_CHUNK_LINES, _CHUNKS_AT_ONCE = 8, 4
_MAX_CHUNKS = 10_000  # Ray holds a block for each from the start
_CONNECT_SECONDS = 10
_SECONDS_TO_NOTICE = 90  # by default, Ray's five health checks of a silent node take up to 65
# Ray Data's own limits are endless, so a model or a line that kills its worker would hang the job.
_RESTARTS, _RETRIES = 10, 3
_NODE = "ray.io/node-id"


def answer_on_cluster(job: RayJob, send: Callable[[str | Lost], None]) -> Generator[Answered]:
    """Runs in the driver."""
    left, loading = job.left, job.loading
    size = max(_CHUNK_LINES, -(-len(left) // _MAX_CHUNKS))
    chunks = [{"indices": pickle.dumps(left[start : start + size])} for start in range(0, len(left), size)]
    with _connected(job.address, loading["threads"]):
        nodes = _live_nodes()
        cpus = {key: int(node["Resources"].get("CPU", 0)) for key, node in nodes.items()}
        threads, places = share_out(cpus, loading["threads"])
        addresses = {key: nodes[key]["NodeManagerAddress"] for key in places}
        own = ray.get_runtime_context().get_node_id()  # whose loss ends the driver
        others = {key: address for key, address in addresses.items() if key != own}
        watcher = threading.Thread(target=_watch, args=[others, send], daemon=True)
        watcher.start()
        probe = ray.remote(num_cpus=0)(lambda: release_digest())  # Ray takes no cached function
        digests = ray.get([probe.options(label_selector={_NODE: key}).remote() for key in places])
        check_nodes(dict(zip(addresses.values(), digests, strict=True)))
        actors = min(sum(places.values()), len(chunks))
        send(f"Ray runs {actors} of the model, each with --threads {threads}.")

        actor_job = replace(job, left=(), loading=with_absolute_paths(loading) | {"threads": threads})
        pool = ray.data.ActorPoolStrategy(
            size=actors,
            max_tasks_in_flight_per_actor=_CHUNKS_AT_ONCE,
            max_concurrent_calls_per_actor=_CHUNKS_AT_ONCE,
            enable_true_multi_threading=True,
        )
        dataset = (
            ray.data.from_items(chunks, override_num_blocks=len(chunks))
            # Only this node need see the file. The actors hold every CPU.
            .map(
                Reader,
                fn_constructor_args=[replace(job.source, path=job.source.path.absolute())],
                compute=ray.data.ActorPoolStrategy(size=1, max_tasks_in_flight_per_actor=1),
                num_cpus=0,
                label_selector={_NODE: own},
            )
            .map(
                Worker,
                fn_constructor_args=[actor_job],
                compute=pool,
                num_cpus=threads,
                max_restarts=_RESTARTS,
                max_task_retries=_RETRIES,
            )
        )
        try:
            for row in dataset.iter_rows():
                outcome = pickle.loads(row["outcome"])
                if isinstance(outcome, ForerunError):
                    raise outcome
                yield outcome
        except (RayActorError, ObjectLostError):
            # A dead node's tasks use up their retries long before the cluster declares it dead.
            watcher.join(_SECONDS_TO_NOTICE)
            raise


def _live_nodes() -> dict[str, Any]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]


def _watch(addresses: Mapping[str, str], send: Callable[[Lost], None]) -> None:
    while addresses:
        time.sleep(1)
        for key in addresses.keys() - _live_nodes().keys():
            send(Lost(addresses[key]))
            return


@contextmanager
def _connected(address: str, threads: int | None) -> Iterator[None]:
    """Ray shuts down only as the process exits, since a late thread of its own may then end it at once."""
    own: dict[str, Any] = {"num_cpus": max(usable_cores(), threads or 1), "include_dashboard": False}
    # Even with the dashboard and the statistics off, that process would ask three clouds' metadata
    # services where it runs, and Ray has no setting against it.
    no_api_server = mock.patch("ray._private.node.Node.start_api_server")
    host, _, port = address.rpartition(":")
    try:
        if host:  # Ray would try a wrong address for minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        with no_api_server:
            ray.init(address, log_to_driver=False, **own if address == LOCAL else {})
    except (OSError, OverflowError, RayError, RuntimeError, ValueError) as error:
        raise ForerunError(
            f"Cannot use the Ray at {address} ({one_line(error)}); check the address."
        ) from error
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    try:
        yield
    except RayError as error:
        cause = str(error).strip().rpartition("\n")[2]  # below a worker's traceback
        raise ForerunError(
            f"Ray gave up ({cause:.300}); check every node's Forerun and memory, and run the command again."
        ) from error
