"""`forerun serve`"""

import logging
import os
import signal
import socket
from contextlib import closing
from typing import Any

import click

from forerun.cli import terminal
from forerun.cli.flags import Command, ModelFlags, model_argument, read_settings
from forerun.errors import ForerunError, needs_extra, one_line

_DRAIN_SECONDS = 600
_UNSENT_BYTES = 2**16


@click.command(cls=Command)
@model_argument
@click.option("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in, and needs a key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option("--api-key", help="What clients must send. By default, FORERUN_API_KEY.")
@click.option("--no-api-key", is_flag=True, help="Answer anyone who can connect, under any host name.")
@click.option("--cors-origin", multiple=True, help="Let the pages of this origin call. May be repeated.")
@click.option("--max-queue", type=click.IntRange(1), default=2048, help="The most replies that run or wait.")
def serve(name: str | None, host: str, port: int, max_queue: int, **flags: Any) -> None:
    """Serve OpenAI clients, with a playground at /. The sampling flags are defaults for the requests."""
    with needs_extra("server", "The server"):
        import uvicorn

        from forerun.server.app import Access, create_app
        from forerun.server.hosts import is_loopback
    key = _key(flags["api_key"], flags["no_api_key"])
    local = key is None and not flags["no_api_key"]
    defaults, loading = read_settings(flags), ModelFlags.read(flags, name)

    # Before the model loads, so that a port in use is reported at once.
    with _listen(host, port) as listener:
        if local and not is_loopback(listener.getsockname()[0]):
            raise ForerunError(
                f"Other machines could use a server on {host!r}; set --api-key or FORERUN_API_KEY, "
                "or pass --no-api-key to let anyone in."
            )
        frontend = loading.load(loading.model)
        if frontend.reads_audio:
            raise ForerunError("The server takes only text; use `forerun generate --audio` for Whisper.")
        frontend.options(defaults)
        access = Access(key, flags["cors_origin"], max_queue, host if local else None)
        app = create_app(frontend, defaults, access)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        # httptools drops the body of a request that offers an upgrade, as Java's client does; h11 reads it.
        config = uvicorn.Config(
            app, http="h11", ws="none", log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS
        )
        logging.getLogger("uvicorn.error").addFilter(_is_not_about_upgrades)
        server = uvicorn.Server(config)  # which drains, and then raises the signal again
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        terminal.note(frontend.summary)
        terminal.note(f"Base URL {url}/v1, playground {url}/", "bold")
        with closing(frontend):
            server.run([listener])


def _is_not_about_upgrades(record: logging.LogRecord) -> bool:
    """A server may ignore the offer of another protocol, yet uvicorn warns twice for each."""
    return not str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket"))


def _key(given: str | None, unwanted: bool) -> str | None:
    # click's envvar would take an empty variable as unset, but it is more likely a secret that is missing.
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
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise ForerunError(
            f"Cannot listen on {host} at port {port} ({one_line(error)}); use another --host or --port."
        ) from error
    # Connections inherit this. Without it, a token's chunk may wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Without this, the kernel takes megabytes from us before a client that has stopped reading is noticed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener
