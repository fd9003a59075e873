"""The same job on Ray Data. Only the command writes, so a task that is run again doubles nothing."""

import os
import pickle
import socket
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import ray
import ray.data
from ray.exceptions import RayError

from forerun.engines.cpu.host import usable_cores
from forerun.errors import ForerunError, one_line
from forerun.tools.batch.answering import Answered
from forerun.tools.batch.nodes import check_nodes, share_out, this_node
from forerun.tools.batch.ray_job import LOCAL, RayJob
from forerun.tools.batch.worker import Reader, Worker

# An actor's chunks hold twice the lines that its loop runs, so that a chunk's last line idles nothing.
_CHUNK_LINES, _CHUNKS_AT_ONCE = 8, 4
_MAX_CHUNKS = 10_000  # Ray holds a block for each from the start
_CONNECT_SECONDS = 10
# Ray Data's own limits are endless, so a model or a line that kills its worker would hang the job.
_RESTARTS, _RETRIES = 10, 3
_NODE = "ray.io/node-id"


def answer_on_cluster(job: RayJob, say: Callable[[str], None]) -> Generator[Answered]:
    """Runs in the driver."""
    left, loading = job.left, job.loading
    size = max(_CHUNK_LINES, -(-len(left) // _MAX_CHUNKS))
    chunks = [{"indices": pickle.dumps(left[start : start + size])} for start in range(0, len(left), size)]
    with _connected(job.address, loading["threads"]):
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        cpus = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]}
        threads, places = share_out(cpus, loading["threads"])
        probe = ray.remote(num_cpus=0)(this_node)
        check_nodes(ray.get([probe.options(label_selector={_NODE: node}).remote() for node in places]))
        actors = min(sum(places.values()), len(chunks))
        say(f"Ray runs {actors} of the model, each with --threads {threads}.")

        paths = {name: _absolute(loading[name]) for name in ("model", "draft", "adapter") if loading[name]}
        actor_job = replace(job, left=(), loading={**loading, **paths, "threads": threads})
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
                label_selector={_NODE: ray.get_runtime_context().get_node_id()},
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
        for row in dataset.iter_rows():
            outcome = pickle.loads(row["outcome"])
            if isinstance(outcome, ForerunError):
                raise outcome
            yield outcome


@contextmanager
def _connected(address: str, threads: int | None) -> Iterator[None]:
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
    finally:
        ray.shutdown()


def _absolute(name: str) -> str:
    """A worker starts in another folder."""
    if name in ("auto", "lookup", "quantized"):
        return name
    kind = next((kind for kind in ("unigram:", "bigram:") if name.startswith(kind)), "")
    path = Path(os.path.expanduser(name.removeprefix(kind)))  # noqa: PTH111
    folder = str(path).rpartition(":")[0]  # with a GGUF file's tag
    return f"{kind}{path.absolute()}" if path.exists() or (folder and Path(folder).is_dir()) else name
