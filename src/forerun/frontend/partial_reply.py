"""The reply of a stream that has not been read to its end."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter
from typing import Any

from forerun.decoding.request import Request, Stats
from forerun.decoding.trace import Round, Tracer
from forerun.errors import ForerunError
from forerun.frontend.job import Job
from forerun.frontend.reply import DraftMarks, Piece, Reply


class PartialReply:
    """It holds just the pieces that were read, however far the loop's thread has run ahead."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self._job: Job | None = None
        self._tracer: Tracer | None = None
        self._passes: list[Stats] = []  # each counts its own rows and time, but only the tokens before it

    def follow(self, job: Job, request: Request) -> None:
        self._job, self._tracer, request.on_pass = job, request.tracer, self._passes.append

    def reply(self) -> Reply:
        if (job := self._job) is None:
            raise ForerunError("This stream has no reply, since it has not started; read a piece first.")
        pieces = list(self.pieces)
        passes = self._passes[: bisect_left(self._passes, len(pieces), key=attrgetter("new_tokens"))]
        thinking = [place for place, piece in enumerate(pieces) if piece.reasoning]
        stats = replace(
            passes[-1] if passes else Stats(job.prompt_tokens),
            new_tokens=len(pieces),
            accepted=sum(piece.guessed for piece in pieces),
            reasoning_tokens=thinking[-1] + 1 - thinking[0] if thinking else 0,
        )
        reply = Reply(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.token_ids],
            [record for piece in pieces for record in piece.logprobs or ()] or None,
            "unfinished",
            job.options.seed,
            stats,
            "".join(piece.reasoning for piece in pieces),
            _calls(delta for piece in pieces for delta in piece.tool_calls),
            job.exact,
            trace=self._rounds_within(len(pieces)),
        )
        return DraftMarks(pieces).mark(reply)

    def _rounds_within(self, count: int) -> list[Round] | None:
        if self._tracer is None:
            return None
        return [each for each in self._tracer.rounds if each.position + len(each.token_ids) <= count]


def _calls(deltas: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    calls: dict[int, list[dict[str, Any]]] = {}
    for delta in deltas:
        calls.setdefault(delta["index"], []).append(delta)
    return [
        {
            "id": own[0]["id"],
            "type": own[0]["type"],
            "function": own[0]["function"]
            | {"arguments": "".join(it["function"]["arguments"] for it in own)},
        }
        for own in calls.values()
    ]
