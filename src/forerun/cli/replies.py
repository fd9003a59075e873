"""Printing one reply as it comes."""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from forerun.cli import terminal
from forerun.cli.flags import read_settings
from forerun.errors import ForerunError
from forerun.frontend.reply import Piece, Stats
from forerun.frontend.stream import Stream
from forerun.settings.call import Settings

_GREEN, _YELLOW = "32", "33"
REPLY_FLAGS = (
    click.Option(["--system"], help="A system message."),
    click.Option(["--show-drafts"], is_flag=True, help="Colour the accepted draft tokens."),
    click.Option(["--json", "as_json"], is_flag=True, help="Print the whole reply as JSON."),
    click.Option(["--trace", "trace_path"], type=Path, metavar="FILE", help="Append each round as JSONL."),
)


def opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def reply_settings(flags: Mapping[str, Any]) -> Settings:
    require_printed(flags, as_json=flags["as_json"])
    return read_settings(flags, {} if flags["trace_path"] is None else {"trace": True})


def require_printed(settings: Mapping[str, Any], *, as_json: bool) -> None:
    if (settings.get("logprobs") or settings.get("top_logprobs")) and not as_json:
        raise ForerunError("Log-probabilities are printed only in JSON; add --json.")


def print_reply(stream: Stream, flags: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """Returns the assistant's message, and whether it is whole: Ctrl-C cuts it short."""
    as_json, show_drafts, tools = flags["as_json"], flags["show_drafts"], flags["tools"] is not None
    pieces: list[Piece] = []
    whole = thinking = False
    with stream:
        try:
            for piece in stream:
                pieces.append(piece)
                if not as_json:
                    if piece.reasoning or (thinking and piece.text):
                        thinking = not piece.text
                        _show_reasoning(piece.reasoning + "\n" * (not thinking))
                    colour = _GREEN if piece.guessed else _YELLOW
                    terminal.show(piece.text, colour if show_drafts else "")
            whole = True
        except KeyboardInterrupt:
            pass
        finally:
            text = "".join(piece.text for piece in pieces)
            if thinking:
                _show_reasoning("\n")
            if not as_json and pieces and (text or not any(piece.tool_calls for piece in pieces)):
                terminal.show("\n")
    calls = stream.reply.tool_calls if whole else []
    for call in () if as_json else calls:
        terminal.show(json.dumps(call, ensure_ascii=False) + "\n")
    if whole and as_json:
        print(json.dumps(asdict(stream.reply)), flush=True)
    notes = [_summary(stream.reply.stats) if whole else f"stopped after {len(pieces)} tokens"]
    if whole and stream.reply.finish_reason == "length":
        notes.append("cut off by --max-tokens or the context" + ", or ended inside a tool call" * tools)
    if whole and not stream.reply.exact:
        notes.append("not exact, because of --lenience")
    if show_drafts:
        notes.append("green tokens are accepted draft tokens, and yellow ones came from the target")
    terminal.note("; ".join(notes))
    finished = calls if whole and stream.reply.finish_reason == "tool_calls" else []
    rest = {"reasoning_content": "".join(piece.reasoning for piece in pieces), "tool_calls": finished}
    return {"role": "assistant", "content": text} | {key: it for key, it in rest.items() if it}, whole


def _show_reasoning(text: str) -> None:
    """Writes to stderr, so that a pipe gets only the answer."""
    text = terminal.inert(text)
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)


def _summary(stats: Stats) -> str:
    if not stats.target_passes:
        return f"{stats.new_tokens} token{'s' * (stats.new_tokens > 1)} in {stats.prompt_seconds:.2f} s"
    later = stats.new_tokens - 1
    return (
        f"{stats.new_tokens} tokens, {later / stats.decode_seconds:.1f} tokens/s, "
        f"{later / stats.target_passes:.2f} tokens for each target pass"
    )
