"""Printing one reply as it comes."""

import json
from dataclasses import asdict

from forerun.api.stream import Stream
from forerun.cli import terminal
from forerun.cli.flags import ReplyFlags
from forerun.decoding.request import Stats

_GREEN, _YELLOW = "32", "33"


def print_reply(stream: Stream, flags: ReplyFlags) -> tuple[str, bool]:
    """Returns the text, and whether it is whole: Ctrl-C cuts it short."""
    pieces: list[str] = []
    whole = False
    with stream:
        try:
            for piece in stream:
                pieces.append(piece.text)
                if not flags.as_json:
                    colour = _GREEN if piece.guessed else _YELLOW
                    terminal.show(piece.text, colour if flags.show_drafts else "")
            whole = True
        except KeyboardInterrupt:
            pass
        finally:
            if not flags.as_json and pieces:
                terminal.show("\n")
    if whole and flags.as_json:
        print(json.dumps(asdict(stream.reply)), flush=True)
    notes = [_summary(stream.reply.stats) if whole else f"stopped after {len(pieces)} tokens"]
    if whole and stream.reply.finish_reason == "length":
        notes.append("cut off by --max-tokens or the context")
    if whole and not stream.reply.exact:
        notes.append("not exact, because of --lenience")
    if flags.show_drafts:
        notes.append("green was guessed, yellow the target supplied")
    terminal.note("; ".join(notes))
    return "".join(pieces), whole


def _summary(stats: Stats) -> str:
    if not stats.target_passes:
        return f"1 token in {stats.prompt_seconds:.2f} s"
    later = stats.new_tokens - 1
    return (
        f"{stats.new_tokens} tokens, {later / stats.decode_seconds:.1f} tokens/s, "
        f"{later / stats.target_passes:.2f} tokens for each target pass"
    )
