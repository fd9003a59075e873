"""/v1/completions"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from forerun.errors import ForerunError
from forerun.frontend.frontend import Frontend
from forerun.frontend.job import Job
from forerun.frontend.reply import Piece, Reply, TokenLogprob
from forerun.protocols.bodies import MAX_BODY_BYTES, Body, Json, optional
from forerun.protocols.call import Call
from forerun.protocols.completions.choices import choices_call, streaming
from forerun.protocols.completions.logprobs import Logprobs, Offsets
from forerun.protocols.openai import OPENAI
from forerun.protocols.route import Route, Service
from forerun.protocols.settings import choice_count
from forerun.settings.call import new_seed
from forerun.settings.checks import whole_number

MAX_CHOICES = 512
MAX_ECHOED = 4_000_000
_MAX_TOKENS = 16  # OpenAI's default


@dataclass
class _Prompt:
    """Its choices have a job each, unless max_tokens is 0. An echo with log-probabilities takes one more."""

    text: str
    ids: list[int]
    choices: range
    score: int | None = None
    jobs: list[int] = field(default_factory=list)
    offsets: Sequence[int] = ()  # of its tokens in its text, if they are echoed


class Completions:
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    has_reasoning = False

    def __init__(
        self, frontend: Frontend, body: Body, settings: Json, salt: str | None, check: Callable[[], None]
    ) -> None:
        prompts, n = read_prompts(body), choice_count(body)
        self._echo = bool(optional(body, "echo", bool))
        self._logprobs, wanted = None, {}
        if (top := body.get("logprobs")) is not None and top is not False:
            self._logprobs = Logprobs(frontend.tokenizer)
            wanted = {"logprobs": True, "top_logprobs": whole_number("logprobs", top, 0, 100)}
        settings = {"max_tokens": _MAX_TOKENS, **settings, "logprobs": False, **wanted, "raw": True}
        if settings.get("seed") is None:
            settings["seed"] = new_seed()  # for all prompts, so that it replays the whole request
        settings["thinking_budget"] = None  # The command's is for chats.
        only_echo = self._echo and settings["max_tokens"] == 0

        self.jobs: list[Job] = []
        self._prompts: list[_Prompt] = []
        self._of_job: list[_Prompt] = []
        self._tokenizer = frontend.tokenizer
        if self._echo and frontend.has_encoder:
            raise ForerunError("An encoder's input has no echo; leave echo out.")
        suffix = _read_suffix(body, len(prompts), echo=self._echo)
        ends = frontend.infill.end_tokens if suffix and not settings.get("ignore_eos") else ()
        self._offsets: dict[int, Offsets] = {}
        echoed = 0
        for index, given in enumerate(prompts):
            check()
            whole = frontend.infill_prompt(given, suffix) if suffix else given
            ids = frontend.tokenize(whole, {"raw": True}, must_fit=True)
            text = (
                given if isinstance(given, str) else self._tokenizer.decode(given, skip_special_tokens=False)
            )
            self._prompts.append(_Prompt(text, ids, range(index * n, index * n + n)))
            echoed += self._echo * n * len(ids) * (1 + wanted.get("top_logprobs", 0))
            if echoed > MAX_ECHOED:
                raise ForerunError(
                    f"The echo has over {MAX_ECHOED:,} entries; ask for fewer prompts or logprobs."
                )
        choices = frontend.prepare_each((prompt.ids for prompt in self._prompts), settings, n, salt)
        made: Counter[tuple[int, ...]] = Counter()
        for prompt in self._prompts:
            check()
            if self._echo and self._logprobs is not None:
                prompt.offsets = self._logprobs.in_prompt(prompt.text, ids := prompt.ids)
                if len(ids) > 1:
                    score = frontend.prepare_score(ids[:1], ids[1:], wanted | {"raw": True}, salt)
                    prompt.score = self._add(prompt, score)
            if not only_echo:
                # A repeated prompt gets further choices, or its copies would all sample the same reply.
                first = made[key := tuple(prompt.ids)]
                made[key] += n
                starts = bool(suffix) and frontend.infill.starts_text(prompt.ids)
                for job in next(choices):
                    choice, own_ends = first + job.choice, {*job.end_tokens, *ends}
                    own = replace(job, choice=choice, end_tokens=own_ends, starts_text=starts)
                    prompt.jobs.append(self._add(prompt, own))

    def choices(self, replies: Sequence[Reply]) -> Iterator[Json]:
        for prompt in self._prompts:
            text, tokens = self._echoed(prompt, None if prompt.score is None else replies[prompt.score])
            self._start_offsets(prompt)
            for i, index in enumerate(prompt.choices):
                if prompt.jobs:
                    reply = replies[prompt.jobs[i]]
                    whole = [*tokens, *(reply.logprobs or ())]
                    yield self._choice(index, text + reply.text, whole, reply.finish_reason)
                else:
                    yield self._choice(index, text, tokens, "length")

    def opening(self) -> Iterator[Json]:
        for prompt in self._prompts:
            self._start_offsets(prompt)
            if self._echo and prompt.score is None:
                yield from self._echoes(prompt, None)

    def deltas(self, job: int, event: Piece | Reply) -> Iterator[Json]:
        prompt = self._of_job[job]
        if job == prompt.score:
            yield from self._echoes(prompt, event) if isinstance(event, Reply) else ()
            return
        index = prompt.choices[job - prompt.jobs[0]]
        if isinstance(event, Reply):
            yield self._choice(index, "", (), event.finish_reason)
        elif event.text or event.logprobs:
            yield self._choice(index, event.text, event.logprobs or (), None)

    def tokens(self, replies: Sequence[Reply]) -> tuple[int, int, int]:
        firsts = [replies[each.jobs[0]] for each in self._prompts if each.jobs and each.score is None]
        return (
            sum(len(prompt.ids) for prompt in self._prompts),
            sum(reply.stats.cached_tokens for reply in firsts),
            sum(replies[job].stats.new_tokens for prompt in self._prompts for job in prompt.jobs),
        )

    def _add(self, prompt: _Prompt, job: Job) -> int:
        # Scoring leaves the prompt cached, and its echo must lead the stream.
        self.jobs.append(replace(job, after=prompt.score))
        self._of_job.append(prompt)
        return len(self.jobs) - 1

    def _start_offsets(self, prompt: _Prompt) -> None:
        if self._logprobs is not None:
            job = self.jobs[prompt.jobs[0]] if prompt.jobs else None
            for index in prompt.choices:
                self._offsets[index] = Offsets(self._tokenizer, prompt.text, job, prompt.offsets)

    def _echoed(self, prompt: _Prompt, score: Reply | None) -> tuple[str, list[TokenLogprob | int]]:
        records = [] if score is None else score.logprobs or []
        return (prompt.text, [prompt.ids[0], *records]) if self._echo else ("", [])

    def _echoes(self, prompt: _Prompt, score: Reply | None) -> Iterator[Json]:
        for index in prompt.choices:
            yield self._choice(index, *self._echoed(prompt, score), None if prompt.jobs else "length")

    def _choice(
        self, index: int, text: str, tokens: Sequence[TokenLogprob | int], reason: str | None
    ) -> Json:
        logprobs = None
        if self._logprobs is not None:
            logprobs = self._logprobs.of_text(tokens, self._offsets[index])
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}


def read_prompts(body: Body) -> list[str | list[int]]:
    match prompts := body.get("prompt"):
        case str() | [int(), *_]:
            prompts = [prompts]
    if not (isinstance(prompts, list) and prompts and all(map(_is_prompt, prompts))):
        raise ForerunError("prompt must be a string, an array of token ids, or an array of either.")
    if len(prompts) * choice_count(body) > MAX_CHOICES:
        raise ForerunError(f"The prompts times n are more than {MAX_CHOICES}; send several requests.")
    return prompts


def _read_suffix(body: Body, prompts: int, *, echo: bool) -> str:
    suffix = optional(body, "suffix", str) or ""
    if suffix and echo:
        raise ForerunError("A prompt with a suffix has no echo; leave one of them out.")
    if prompts * len(suffix) > MAX_BODY_BYTES:
        raise ForerunError(
            f"The suffix times the prompts has over {MAX_BODY_BYTES:,} characters; send several requests."
        )
    return suffix


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(each) is int for each in value))


def _prepare(service: Service, body: Body, check: Callable[[], None]) -> Call:
    settings, stream = service.settings(body, "completions"), streaming(body, may_draft=False)
    completions = Completions(service.frontend, body, settings, service.salt(body), check)
    return choices_call(completions, service, stream)


ROUTE = Route(OPENAI, _prepare, lambda body: choice_count(body) * len(read_prompts(body)))
