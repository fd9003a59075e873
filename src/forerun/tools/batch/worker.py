"""What runs on a cluster's nodes. Chunks travel pickled, since Arrow has no type for a user's JSON."""

import pickle
from collections.abc import Mapping
from typing import Any

from ray.util import get_node_ip_address

from forerun.errors import ForerunError
from forerun.frontend.frontend import Frontend
from forerun.loading.load import load_pairs
from forerun.loading.progress import Progress
from forerun.tools.batch.answering import Answered, answer, require_context
from forerun.tools.batch.identity import Target, find_target, load_options
from forerun.tools.batch.lines import Line
from forerun.tools.batch.ray_job import RayJob
from forerun.tools.batch.source import Cursor, Source


class Reader:
    """The actor that has the input open. It is given one chunk at a time, in order."""

    def __init__(self, source: Source) -> None:
        self._cursor = Cursor(source)

    def __call__(self, row: Mapping[str, bytes]) -> dict[str, bytes]:
        try:
            return {"lines": pickle.dumps(list(self._cursor.read(pickle.loads(row["indices"]))))}
        except ForerunError as error:
            return {"lines": pickle.dumps(error)}


class Worker:
    """An actor with one model. It is given several chunks at once, which share its loop.

    A user's error comes back as a result: raised, it would reach the terminal as pages of Ray's own.
    """

    def __init__(self, job: RayJob) -> None:
        self._defaults = job.defaults
        self._node = get_node_ip_address()  # type: ignore[no-untyped-call]
        self._loaded: Frontend | ForerunError
        try:
            self._loaded = load_like(job.loading, job.target)
            require_context(self._loaded, job.context)
        except ForerunError as error:
            self._loaded = ForerunError(f"On the Ray node {self._node}: {error}")

    def __call__(self, row: Mapping[str, bytes]) -> dict[str, bytes]:
        return {"outcome": pickle.dumps(self._answer(pickle.loads(row["lines"])))}

    def _answer(self, lines: list[Line] | ForerunError) -> Answered | ForerunError:
        if isinstance(lines, ForerunError):
            return lines
        if isinstance(self._loaded, ForerunError):
            return self._loaded
        records = [record for each in answer(self._loaded, lines, self._defaults) for record in each.records]
        node = f"{self._node} ({self._loaded.run_by})"
        return Answered(records, self._loaded.context_length, node)


def load_like(loading: Mapping[str, Any], target: Target) -> Frontend:
    if find_target(loading, Progress()) != target:
        raise ForerunError(
            f"{loading['model']} has other files than where the command runs; copy them, or give --revision."
        )
    return Frontend(load_pairs(load_options(loading), [loading["draft"]], Progress())[0])
