"""Input files for `forerun batch`, and what the library answers to them."""

import json
import subprocess
from contextlib import contextmanager
from dataclasses import asdict

from support.command import COMMAND
from support.server import eventually

import forerun

SMALL = 0.0005  # a --cache-gb that lowers a tiny model's context


def write(path, rows):
    path.write_bytes(
        b"".join((row if isinstance(row, bytes) else json.dumps(row).encode()) + b"\n" for row in rows)
    )
    return path


def read(path):
    """Without the statistics, which tell of timing."""
    return [_steady(json.loads(line)) for line in path.read_text().splitlines()]


def seeded(count, tokens):
    """Of uneven lengths, so that they end out of order."""
    return [
        {"id": i, "prompt": f"line {i}", "seed": i, "temperature": 0.9, "max_tokens": 1 + i * 37 % tokens}
        for i in range(count)
    ]


def generated(model, rows, **flags):
    """By `Model.generate`, one at a time."""
    found = []
    with forerun.load(model, threads=1) as loaded:
        for row in rows:
            settings = flags | row
            own = {"id": settings.pop("id")} if "id" in row else {}
            prompt = settings.pop("prompt", None) or settings.pop("messages")
            reply = loaded.generate(prompt, **settings)
            if "schema" in settings:
                own["parsed"] = json.loads(reply.text) if reply.finish_reason == "stop" else None
            found.append(_steady(own | asdict(reply)))
    return found


def lowered_context(model):
    with forerun.load(model, threads=1, cache_gb=SMALL, draft="lookup") as loaded:
        return loaded.context_length


def _steady(record):
    return {name: value for name, value in record.items() if name not in ("stats", "trace")}


@contextmanager
def under_way(source, out, *flags):
    """The command's process, once it has written a record."""
    command = [*COMMAND, "batch", *map(str, (source, "-o", out, *flags))]
    before = out.stat().st_size if out.exists() else 0
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:

        def written():
            assert process.poll() is None, process.stderr.read()
            return out.exists() and b"\n" in out.read_bytes()[before:]

        try:
            eventually(written, 300)
            yield process
        finally:
            process.kill()
