"""Printing one reply as it comes."""

import json
import sys
from dataclasses import asdict
from typing import Any

from forerun.cli import terminal
from forerun.cli.flags import ReplyFlags
from forerun.decoding.request import Stats
from forerun.frontend.reply import Piece
from forerun.frontend.stream import Stream

_GREEN, _YELLOW = "32", "33"


def print_reply(stream: Stream, flags: ReplyFlags, *, tools: bool) -> tuple[dict[str, Any], bool]:
    """Returns the assistant's message, and whether it is whole: Ctrl-C cuts it short."""
    pieces: list[Piece] = []
    whole = thinking = False
    with stream:
        try:
            for piece in stream:
                pieces.append(piece)
                if not flags.as_json:
                    if piece.reasoning or (thinking and piece.text):
                        thinking = not piece.text
                        _show_thought(piece.reasoning + "\n" * (not thinking))
                    colour = _GREEN if piece.guessed else _YELLOW
                    terminal.show(piece.text, colour if flags.show_drafts else "")
            whole = True
        except KeyboardInterrupt:
            pass
        finally:
            text = "".join(piece.text for piece in pieces)
            if thinking:
                _show_thought("\n")
            if not flags.as_json and pieces and (text or not any(piece.tool_calls for piece in pieces)):
                terminal.show("\n")
    calls = stream.reply.tool_calls if whole else []
    for call in () if flags.as_json else calls:
        terminal.show(json.dumps(call, ensure_ascii=False) + "\n")
    if whole and flags.as_json:
        print(json.dumps(asdict(stream.reply)), flush=True)
    notes = [_summary(stream.reply.stats) if whole else f"stopped after {len(pieces)} tokens"]
    if whole and stream.reply.finish_reason == "length":
        notes.append("cut off by --max-tokens or the context" + ", or ended inside a tool call" * tools)
    if whole and not stream.reply.exact:
        notes.append("not exact, because of --lenience")
    if flags.show_drafts:
        notes.append("green was guessed, yellow the target supplied")
    terminal.note("; ".join(notes))
    finished = calls if whole and stream.reply.finish_reason == "tool_calls" else []
    reasoning = "".join(piece.reasoning for piece in pieces) or None
    return {"role": "assistant", "content": text, "reasoning": reasoning, "tool_calls": finished}, whole


def _show_thought(text: str) -> None:
    """On stderr, so that a pipe gets the answer alone."""
    text = terminal.inert(text)
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)


def _summary(stats: Stats) -> str:
    if not stats.target_passes:
        return f"1 token in {stats.prompt_seconds:.2f} s"
    later = stats.new_tokens - 1
    return (
        f"{stats.new_tokens} tokens, {later / stats.decode_seconds:.1f} tokens/s, "
        f"{later / stats.target_passes:.2f} tokens for each target pass"
    )
