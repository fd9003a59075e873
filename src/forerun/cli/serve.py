"""`forerun serve`"""

import os
import signal
import socket
from dataclasses import replace
from typing import Annotated

import typer

from forerun.cli import terminal
from forerun.cli.flags import AskedToSpeculate, ModelFlags, ModelName, SamplingFlags
from forerun.errors import ForerunError, needs_extra, one_line
from forerun.frontend.frontend import Frontend

_DRAIN_SECONDS = 600


def serve(
    loading: ModelFlags,
    sampling: SamplingFlags,
    name: ModelName = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in, and needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="FORERUN_API_KEY", help="What clients must send.")
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Answer anyone who can connect, under any host name.")
    ] = False,
    cors_origin: Annotated[
        list[str] | None, typer.Option(help="Let the pages of this origin call. May be repeated.")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="The most sequences that run or wait.")] = 2048,
    speculate: AskedToSpeculate = True,
) -> None:
    """Serve OpenAI clients, with a playground at /. The sampling flags are defaults for the requests."""
    with needs_extra("server", "The server"):
        import uvicorn

        from forerun.server.app import Access, create_app
        from forerun.server.hosts import is_loopback
    key = _key(api_key, no_api_key)
    local = key is None and not no_api_key
    defaults, name = sampling.settings(speculate=speculate), name or loading.model

    # Before the model loads, so that a taken port is told at once.
    with _listen(host, port) as listener:
        if local and not is_loopback(listener.getsockname()[0]):
            raise ForerunError(
                f"Other machines could use a server on {host!r}; set --api-key or FORERUN_API_KEY, "
                "or pass --no-api-key to let anyone in."
            )
        frontend = replace(loading, model=name).load(speculate=speculate)
        if frontend.engine.traits.encoder == "audio":
            raise ForerunError("The server takes only text; use `forerun generate --audio` for Whisper.")
        frontend.settle(defaults)
        access = Access(key, cors_origin or (), max_queue, host if local else None)
        app = create_app(Frontend(frontend.pair, name), defaults, access)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        # uvicorn drains, and then raises the signal again.
        server = uvicorn.Server(
            uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS, ws="none")
        )
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        terminal.note(frontend.summary)
        terminal.note(f"Base URL {url}/v1, playground {url}/", "bold")
        server.run([listener])


def _key(given: str | None, unwanted: bool) -> str | None:
    # typer takes an empty variable for an unset one, but it is more likely a secret that failed to arrive.
    key = os.environ.get("FORERUN_API_KEY") if given is None else given
    if unwanted and key and key.strip():
        raise ForerunError("--no-api-key contradicts --api-key or FORERUN_API_KEY; drop one of them.")
    if unwanted or key is None:
        return None
    if not key.strip():
        name = "FORERUN_API_KEY" if given is None else "The API key"
        raise ForerunError(f"{name} is empty; give a key, or pass --no-api-key to run without one.")
    return key.strip()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError) as error:
        raise ForerunError(
            f"Cannot listen on {host} at port {port} ({one_line(error)}); use another --host or --port."
        ) from error
    # Connections inherit this. Without it, a token's chunk may wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
