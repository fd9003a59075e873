"""The playground's files, and what it needs to know of the server."""

from pathlib import Path

from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from forerun.protocols.bodies import Json
from forerun.protocols.route import Service
from forerun.server.metrics import Metrics

_FOLDER = Path(__file__).parent / "playground"
_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"


class Files(StaticFiles):
    def __init__(self) -> None:
        super().__init__(directory=_FOLDER)

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"  # or a browser would mix the scripts of two releases
        return response


async def html() -> Response:
    """Without no-store, Firefox's Back revives the page with an outdated copy of its storage."""
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-store"}
    return FileResponse(_FOLDER.with_suffix(".html"), headers=headers)


def status(service: Service, metrics: Metrics) -> Json:
    """From the two counts, a race learns whether it had the server to itself."""
    frontend = service.frontend
    options = frontend.options(service.defaults)
    return {
        "model": frontend.name,
        "context_length": frontend.context_length,
        "temperature": options.sampling.temperature,
        "speculates": frontend.speculates(options),
        "in_flight": len(metrics.in_flight),
        "submitted": metrics.submitted,
    }
