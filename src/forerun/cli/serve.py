"""`forerun serve`"""

import logging
import os
import re
import signal
import socket
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from forerun.cli import log, terminal
from forerun.cli.environment import CommandWithVariables
from forerun.cli.flags import ModelFlags, model_argument, read_settings
from forerun.errors import ForerunError, needs_extra, one_line
from forerun.settings.checks import real_number

_MAX_DRAIN_SECONDS = 86_400
_UNSENT_BYTES = 2**16


@click.command(cls=CommandWithVariables)
@model_argument
@click.option("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in, and needs a key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option("--api-key", help="What clients must send.")
@click.option("--no-api-key", is_flag=True, help="Answer anyone who can connect, under any host name.")
@click.option("--cors-origin", multiple=True, help="Let the pages of this origin call. May be repeated.")
@click.option("--max-queue", type=click.IntRange(1), default=2048, help="The most replies that run or wait.")
@click.option("--served-model-name", help="By default, its name as given, or the last part of its path.")
@click.option("--drain-seconds", type=float, default=600, help="What open requests get after SIGTERM.")
@click.option(
    "--log-level",
    type=click.Choice(log.LEVELS, case_sensitive=False),
    default="info",
    help="info has a line for each request, and debug also for probes.",
)
def serve(name: str | None, host: str, port: int, max_queue: int, **flags: Any) -> None:
    """Serve OpenAI and Anthropic clients, with a playground at /. Sampling flags set the defaults."""
    with needs_extra("server", "The server"):
        from forerun.server.app import Access, create_app
        from forerun.server.cutoff import Cutoff
        from forerun.server.hosts import is_loopback
        from forerun.server.process import Server
    log.start(flags["log_level"])
    key = _key(flags["api_key"], flags["no_api_key"])
    local = key is None and not flags["no_api_key"]
    defaults, loading = read_settings(flags), ModelFlags.read(flags, name)
    drain_seconds = real_number("--drain-seconds", flags["drain_seconds"], 0, _MAX_DRAIN_SECONDS)
    if any(re.search(r"[\s,]", origin) for origin in flags["cors_origin"]):
        raise ForerunError("--cors-origin takes one origin; repeat it, or give its variable a JSON array.")

    # Before the model loads, so that a port in use is reported at once.
    with _listen(host, port) as listener:
        if local and not is_loopback(listener.getsockname()[0]):
            raise ForerunError(
                f"Other machines could use a server on {host!r}; set --api-key or FORERUN_API_KEY, "
                "or pass --no-api-key to let anyone in."
            )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        served = flags["served_model_name"] or _public_name(name or flags["model"])
        with closing(loading.load(served)) as frontend:
            if frontend.reads_audio:
                raise ForerunError("The server takes only text; use `forerun generate --audio` for Whisper.")
            frontend.options(defaults)
            access, cutoff = Access(key, flags["cors_origin"], max_queue, host if local else None), Cutoff()
            server = Server(create_app(frontend, defaults, access, cutoff), cutoff, drain_seconds)
            terminal.note(frontend.summary)
            terminal.note(f"Base URL {url}/v1, playground {url}/", "bold")
            server.run([listener])
            logging.getLogger("forerun").info("The drain has ended. Closing the model.")
    if server.stopped_by == signal.SIGINT:
        raise click.exceptions.Exit(130)


def _public_name(model: str) -> str:
    """Clients see it, so it shows nothing of where the model's files lie."""
    path = os.path.expanduser(model)  # noqa: PTH111
    for place in (path, path.rpartition(":")[0]):  # a folder of GGUF files has a tag
        if os.path.exists(place):  # noqa: PTH110
            return Path(os.path.abspath(place)).name + path.removeprefix(place)  # noqa: PTH100
    return model


def _key(given: str | None, unwanted: bool) -> str | None:
    # Any other empty variable counts as unset, but this one is more likely a secret that is missing.
    key = os.environ.get("FORERUN_API_KEY") if given is None else given
    if unwanted and key and key.strip():
        raise ForerunError("--no-api-key contradicts --api-key or FORERUN_API_KEY; drop one of them.")
    if unwanted or key is None:
        return None
    if not key.strip():
        name = "FORERUN_API_KEY" if key == os.environ.get("FORERUN_API_KEY") else "The API key"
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
