"""Random cases against plain decoding in a fresh state, bit for bit. docs/exactness.md says how to run more.

The test steps the loop itself and fakes the clock, so that a case's number decides all that happens in it.
"""

import json
import os
import random
import shutil
import time
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from weakref import WeakKeyDictionary

import numpy as np
import pytest
from support import dflash, encoder_decoders, families, fp8, gguf_files, mtp, tiny
from support.encoder_decoders import FORMS
from support.table import RandomTrees, finish
from support.traces import check_trace

import forerun
from forerun.decoding.loop import Loop
from forerun.decoding.memory import Memory
from forerun.decoding.scoring import ScoreTree
from forerun.engines.cpu import _native
from forerun.engines.cpu.engine import CpuEngine
from forerun.frontend.bulk import prepare_many
from forerun.settings.many import Many

PER_LOAD = 10  # a load costs more than a case, so these share one, with all that it has cached and learnt
DECODERS = [
    *families.TEXT_ONLY,
    "ministral3",
    "mixtral moe",
    "phi3",
    "long window",
    "bf16",
    "f16",
    "Q4_1",
    "MXFP4",
    "ruled",
    "granite3",
    "FP8",
]
DRAFTS = [
    "lookup",
    "quantized",
    "sibling",
    "function",
    "stranger",
    "other tokens",
    "bigram",
    "with an encoder",
]
HEADS = ["dflash", "dspark", "mtp"]  # the last brings its own target
# Loads take turns at the targets of one kind and at its drafters. Those lists' lengths share no factor.
KINDS = {
    "decoders": (DECODERS, DRAFTS),
    "encoder-decoders": (list(FORMS), DRAFTS),
    "heads": (["llama3", "long window", "qwen3 moe", "qwen3.5", "gemma4", "ruled", "gpt2"], HEADS),
}
USUAL = PER_LOAD * len(DECODERS)
WAYS = {"chain": 3, "prediction": 2, "random trees": 4, "rejection": 2, "score": 2, "plain": 1}
CONSTRAINTS = {
    "choices": ["ab", "abba", "ba", "cd", "dzz"],
    "regex": "[a-d]{1,4}zz(ab|cd)+z",
    "grammar": 'root ::= "ab" root "z" | [cd]{2}',
}
EVENTS = [
    *(f"{way} accepted" for way in ("chain", "prediction", "random trees", "rejection", "beams")),
    *("cache hit", "cancelled midway", "preempted", "shared pass", "stopped at a guess", "schema", "score"),
    *("later choice", "own settings", "score tree"),
    "traced",
    *("own functions accepted", "bans accepted"),
    *CONSTRAINTS,
]
LETTERS = "abcdz"
SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "id": {"enum": ["ab", "abba", "cede"]}},
    "required": ["on", "id"],
    "additionalProperties": False,
}
WORD = {"enum": ["ab", "abba", "cede"]}  # T5 cannot spell braces
SETTINGS = {
    "top_k": [1, 3, 40],
    "top_p": [0.5, 0.95],
    "min_p": [0.02, 0.3],
    "repetition_penalty": [0.8, 1.3],
    "presence_penalty": [-0.5, 1.0],
    "frequency_penalty": [-0.2, 0.4],
    "top_logprobs": [2],
}


class OwnFunctions:
    """A logits processor and a `stop_when`, whose state is a hash of all that they have been shown.

    `states` is shared with the other runs of the same prompt and settings, of which the first is plain.
    """

    def __init__(self, letters, states):
        self.letters, self.states, self.state, self.calls = letters, states, 0, 0

    @classmethod
    def start(cls, settings):
        """The settings for one more reply."""
        if "own functions" not in settings:
            return settings
        own = cls(*(settings := dict(settings)).pop("own functions"))
        return settings | {"logits_processors": [own.process], "stop_when": own.stop}

    def see(self, place, value):
        self.state, self.calls = zlib.crc32(value, self.state), self.calls + 1
        assert self.states.setdefault(place, self.state) == self.state
        return self.state

    def process(self, ids, logits):
        if (state := self.see(("process", *ids), logits.tobytes())) % 3 == 0:
            logits[self.letters[state % len(self.letters)]] += 4
        return logits

    def stop(self, so_far):
        state = self.see(("stop", *so_far.token_ids), repr(so_far).encode())
        assert self.calls == 2 * len(so_far.token_ids)
        return state % 16 == 0


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @cache
    def file(name):
        folder = tmp_path_factory.mktemp("promise")
        match name:
            case "bf16":
                return tiny.save(folder, eos_token_id=ord("z") - ord("!"))
            case "f16":
                return tiny.save(folder, dtype=np.float16, attention_bias=True, tie_word_embeddings=True)
            case "Q4_1" | "MXFP4":
                return gguf_files.save(folder / "a.gguf", tiny.save(folder, hidden_size=96), name)
            case "FP8":
                return fp8.save(families.saved("qwen3.5 moe"), folder, "low blocks")[0]
            case "ruled":
                rules = {"eos_token_id": tiny.END, "min_new_tokens": 5, "no_repeat_ngram_size": 4}
                shutil.copytree(families.saved("gemma3"), folder, dirs_exist_ok=True)
                (folder / "generation_config.json").write_text(json.dumps(rules))
            case "other tokens":
                tiny.save_tokenizer(tiny.save(folder), reverse=True)
            case "bigram":
                (folder / "a.txt").write_text("abcdzzdcbaaczbdd")
                return f"bigram:{folder / 'a.txt'}"
            case _:
                return (encoder_decoders if name in FORMS else families).saved(name)
        return folder

    return file


def fake_clock(patch, rng, target):
    """Only passes take time, and erratically. The target's are the slowest."""
    now, costs, run = [0.0], WeakKeyDictionary({target: 1.0}), CpuEngine.run
    slope = rng.choice([0, 0.03, 0.3])

    def timed(engine, batch):
        cost = costs.setdefault(engine, rng.choice([0.01, 0.05, 0.3]))
        now[0] += cost * (1 + slope * sum(len(rows.tokens) for rows in batch)) * rng.lognormvariate(0, 0.3)
        return run(engine, batch)

    patch.setattr(CpuEngine, "run", timed)
    patch.setattr(time, "perf_counter", lambda: now[0])


@dataclass
class Call:
    way: str
    expected: object
    request: object
    events: list
    arrival: int
    patience: float  # the steps until it is cancelled
    settings: dict


class Trial:
    """A model under test, and another load of it that only ever runs one request from empty caches."""

    def __init__(self, number, targets, drafts, files, patch, seen):
        rng = self.rng = random.Random(number)
        self.draft, self.seen, self.pressure = drafts[number % len(drafts)], seen, 0
        self.asked, self.texts, self.decoded = [], [], []
        name = targets[number % len(targets)]
        name = self.name = rng.choice([mtp.DENSE, mtp.SPARSE]) if self.draft == "mtp" else name
        target = mtp.saved(name) if self.draft == "mtp" else files(name)
        patch.setenv("FORERUN_ISA", rng.choice(_native.instruction_sets()))
        quantize = None if name in ("Q4_1", "MXFP4") else rng.choice([None, None, "int8", "int4"])
        load = partial(forerun.load, target, quantize=quantize)
        match self.draft:
            case "lookup" | "quantized":
                draft = self.draft
            case "function":
                draft = self.guess
            case "mtp":
                draft = "auto"
            case "dflash" | "dspark":
                dialects = [
                    name for name, it in dflash.RECIPES.items() if bool(it.rank) == (self.draft == "dspark")
                ]
                draft = dflash.random_head(rng.choice(dialects), target)
            case other:
                strangers = {"stranger": rng.choice(DECODERS), "with an encoder": rng.choice(list(FORMS))}
                draft = files({"sibling": name, **strangers}.get(other, other))
        self.reference = cache(lambda drafted: load(draft=draft if drafted else "lookup", threads=1))
        self.model = load(draft=draft, threads=rng.choice([1, 1, 1, 1, 2, 2, 3, 5]))
        frontend, chunk = self.model._frontend, rng.choice([None, None, 19, 50, 300])
        memory = Memory(10**5, lambda slots, rows: slots * self.pressure)
        self.loop = Loop(frontend.probe.engine, frontend.probe.drafter, memory, chunk)
        self.vocab_size, spellings = frontend.engine.vocab_size, frontend.tokenizer.vocabulary()
        self.letters = [spellings[letter] for letter in LETTERS]
        fake_clock(patch, rng, frontend.engine)

    def guess(self, ids):
        """Right for a few tokens, and then wrong. Sometimes it gives q."""
        text = next((text for text in reversed(self.decoded) if text[: len(ids)] == ids), ids)
        chain = [*text[len(ids) :][: self.rng.randrange(9)], self.rng.randrange(self.vocab_size)]
        if self.rng.random() < 0.4:
            return 0.2 / self.vocab_size + 0.8 * np.eye(self.vocab_size)[chain[0]]
        return chain

    def prompt(self):
        """Often part of an earlier text. Replies cross the edges of pages, and of the longest window."""
        rng, start = self.rng, []
        if self.texts and rng.random() < 0.6:
            text = rng.choice(self.texts[-6:])
            start = text[: max(0, len(text) - rng.choice([0, 1, rng.randrange(25), rng.randrange(300)]))]
            length = rng.choice([0, 1, 3, 20])
        else:
            length = rng.choices([14, 40, 130, 258, 310], [12, 4, 4, 1, 1])[0] - rng.randrange(14)
        return [*start[:330], *rng.choices(rng.choice([range(self.vocab_size), self.letters]), k=length)] or [
            0
        ]

    def settings(self):
        rng = self.rng
        settings = {name: rng.choice(values) for name, values in SETTINGS.items() if rng.random() < 0.25}
        settings |= {"max_tokens": rng.randint(1, 16), "seed": rng.randrange(3), "logprobs": True}
        # Replies of a few letters repeat themselves, meet stop strings, and can be given as text.
        if rng.random() < 0.6:
            settings["logit_bias"] = dict.fromkeys(self.letters, rng.choice([5, 30]))
        if rng.random() < 0.08:
            return (
                settings | self.bans(1) | {"num_beams": rng.choice([2, 3]), "max_tokens": rng.randint(1, 7)}
            )
        if rng.random() < 0.25:
            settings["own functions"] = self.letters, {}
        if rng.random() < 0.4:
            settings["stop"] = ["".join(rng.choices(LETTERS, k=size)) for size in (2, 2, 3)]
        if rng.random() < 0.04 and self.name != "ruled":  # whose rules may ban all that a schema allows
            settings |= {"schema": WORD if self.name in FORMS else SCHEMA, "max_tokens": 30}
        elif rng.random() < 0.15 and self.name not in ("ruled", "bf16"):  # whose z is its end token
            settings |= dict([rng.choice([*CONSTRAINTS.items()])], max_tokens=20)
            if "choices" in settings:
                settings.pop("own functions", None)
        else:
            settings |= self.bans(settings["max_tokens"])
        return settings | {"temperature": rng.choice([0, 0, 0.3, 0.8, 1.5])}

    def bans(self, max_tokens):
        rng = self.rng
        bans = {
            "min_tokens": rng.randint(0, max_tokens),
            "no_repeat_ngram_size": rng.randrange(5),
            "bad_words_ids": [rng.choices(self.letters, k=size) for size in (1, 2, 2, 3)],
            "bad_words": ["".join(rng.choices(LETTERS, k=size)) for size in (2, 2, 3)],
        }
        return {name: value for name, value in bans.items() if rng.random() < 0.15}

    def thinking(self, settings):
        """A chat whose template opens the thinking. These vocabularies close it in nine tokens."""
        rng = self.rng
        budget = {"thinking_budget": rng.randrange(9), "chat_template_kwargs": {"opening": "<think>"}}
        longer = {"max_tokens": settings["max_tokens"] + 12}
        return "".join(rng.choices(LETTERS, k=rng.randint(1, 20))), settings | budget | longer

    def alone(self, prompt, settings, drafted=False):
        reference = self.reference(drafted)
        reference._frontend.probe.clear_prefix_caches()
        return reference.generate(prompt, speculate=drafted, **OwnFunctions.start(settings))

    def in_bulk(self, first, prompt, settings):
        """The others of a `generate_many`, which arrive with the first: samples, and an earlier prompt."""
        rng, frontend, reference, calls = self.rng, self.model._frontend, self.reference(False)._frontend, []
        prompts, owns = zip(
            (prompt, settings), *(each[:2] for each in rng.sample(self.asked, 1)), strict=True
        )
        n, count = rng.choice([(2, 1), (3, 1), (1, 2), (2, 2)])
        shared = {"seed": 99, "logprobs": True}
        per_prompt = [{name: own[name] for name in own.keys() - {"logprobs"}} for own in owns[:count]]
        for index in range(1, n * count):
            # Here each sample needs functions of its own, since only the front end makes them take turns.
            many = Many.of(shared | {"n": n, "per_prompt": [*map(OwnFunctions.start, per_prompt)]})
            job = prepare_many(frontend, prompts[:count], many)[index]
            own = OwnFunctions.start(owns[index // n])
            plain = {name: own[name] for name in own.keys() - {"draft_tokens", "prediction"}}
            plain_job = reference.prepare(prompts[index // n], plain | {"speculate": False}, n)[index % n]
            finish(Loop(reference.engine), reference.probe.request(plain_job, (expected := []).append))
            request = frontend.probe.request(job, (events := []).append)
            calls.append(
                replace(
                    first, expected=expected[-1], request=request, events=events, settings=owns[index // n]
                )
            )
        self.seen.update({"later choice": n > 1, "own settings": count > 1})
        return calls

    def among_decoys(self, tokens):
        """The fields of a job that scores these tokens in a tree."""
        rng = self.rng
        decoys = [(*tokens[: rng.randrange(len(tokens))], *rng.choices(self.letters, k=3)) for _ in range(4)]
        tree = ScoreTree(sorted({tokens, *decoys}))
        return {"scored": (), "score_tree": tree, "max_tokens": len(tree.edges)}

    def calls(self):
        rng, frontend = self.rng, self.model._frontend
        if not self.asked or rng.random() < 0.6:
            prompt, settings = self.prompt(), self.settings()
            if rng.random() < 0.1 and frontend.tokenizer.chat_template:
                prompt, settings = self.thinking(settings)
            self.asked.append((prompt, settings, self.alone(prompt, settings)))
        else:
            self.asked.append(rng.choice(self.asked))
        prompt, settings, expected = self.asked[-1]
        settings = dict(settings)
        [way] = (
            ["beams"] if "num_beams" in settings else rng.choices([self.draft, *WAYS], [8, *WAYS.values()])
        )
        if way == "chain" or (way in ("prediction", "rejection", "beams") and rng.random() < 0.5):
            settings["draft_tokens"] = rng.choice([1, 2, 4, 7])
        # Our function guesses at random, which would change what that rule samples.
        if way == "rejection" and not (self.draft == "function" and settings["temperature"]):
            settings["rule"] = way
            # The paper's rule samples other tokens than plain decoding, but always the same with one drafter.
            expected = self.alone(prompt, settings, drafted=True) if settings["temperature"] else expected
        settings["trace"] = way != "beams" and "choices" not in settings and rng.random() < 0.4
        ids = prompt
        if "thinking_budget" in settings:
            ids = self.model.tokenize(prompt, chat_template_kwargs=settings["chat_template_kwargs"])
            self.seen["thinking closed"] += bool(expected.reasoning and expected.text)
        self.texts.append(ids + expected.token_ids)
        if way == "prediction":
            cut = rng.randint(0, len(expected.text))
            settings["prediction"] = expected.text[:cut] + rng.choice(["", "x"]) + expected.text[cut + 1 :]
        if way == "score":
            job = frontend.prepare_score(ids, expected.token_ids, {})
            if rng.random() < 0.5:
                way, job = "score tree", replace(job, **self.among_decoys(tuple(expected.token_ids)))
        else:
            [job] = frontend.prepare(prompt, OwnFunctions.start(settings) | {"speculate": way != "plain"})
        request = frontend.probe.request(job, (events := []).append)
        self.decoded.append(text := [*request.prompt, *expected.token_ids])
        if way == "random trees":
            request.draft = RandomTrees(rng.randrange(2**32), text + rng.choices(text, k=30), self.vocab_size)
        self.seen.update(settings.keys() & {"schema", *CONSTRAINTS})
        patience = rng.randrange(8) if rng.random() < 0.2 else np.inf
        call = Call(way, expected, request, events, rng.choice([0, 0, rng.randrange(9)]), patience, settings)
        if way in (self.draft, "chain", "prediction") and rng.random() < 0.15:
            return [call, *self.in_bulk(call, prompt, settings)]
        return [call]

    def run_case(self):
        rng = self.rng
        calls = [call for _ in range(rng.choice([1, 1, 2, 2, 2, 4])) for call in self.calls()]
        squeezed = rng.random() < 0.25
        sequences = []
        for step in count():
            for call in calls:
                if step == call.arrival:
                    call.request.group = rng.choice([None, 1, 1])
                    sequences.append(self.loop.add(call.request))
                call.request.paused = squeezed and rng.random() < 0.1
                call.request.cancelled = step >= call.arrival + call.patience
            # Slots become dear, as if the replies had grown long.
            self.pressure = rng.choice([0, 100, 400]) * squeezed
            started = [each for each in sequences if each.kv_cache is not None]
            self.loop.step()
            self.seen["preempted"] += sum(each.kv_cache is None and not each.done for each in started)
            self.seen["shared pass"] += self.loop.scheduler.load.running > 1
            if all(call.request.ended for call in calls):
                break
            assert step < 1000, "the loop is stuck"
        for call in calls:
            self.check(call)

    def check(self, call):
        (*pieces, reply), expected, seen = call.events, call.expected, self.seen
        tokens = [token for piece in pieces for token in piece.token_ids]
        assert tokens == expected.token_ids[: len(tokens)], call.way
        logprobs = [each.logprob for piece in pieces for each in piece.logprobs]
        assert logprobs == [each.logprob for each in expected.logprobs[: len(tokens)]], call.way
        seen["tokens"] += len(tokens)
        seen["requests"] += 1
        if isinstance(reply, BaseException):
            if not call.request.cancelled or "was closed before" not in str(reply):
                raise reply
            seen["cancelled midway"] += bool(tokens)
        elif call.way == "score tree":
            records = call.request.score_tree.by_continuation(reply.logprobs)[tuple(expected.token_ids)]
            assert records == [replace(each, top=[]) for each in expected.logprobs]
            seen["score tree"] += 1
        elif call.way == "score":
            assert reply.token_ids == expected.token_ids
            seen["score"] += 1
        else:
            assert tiny.exact(reply) == tiny.exact(expected), call.way
            assert "".join(piece.text for piece in pieces) == reply.text
            seen[f"{call.way} accepted"] += reply.stats.accepted
            seen["own functions accepted"] += reply.stats.accepted * ("own functions" in call.settings)
            seen["bans accepted"] += reply.stats.accepted * ("bad_words_ids" in call.settings)
            seen["cache hit"] += reply.stats.cached_tokens > 0
            seen["stopped at a guess"] += reply.finish_reason == "stop" and pieces[-1].guessed
            assert (reply.trace is None) == (call.request.tracer is None)
            if reply.trace is not None:
                check_trace(reply, [piece.guessed for piece in pieces])
                seen["traced"] += reply.stats.accepted


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_but_the_prompt_and_the_settings_reaches_a_reply(files, kind):
    bounds = [int(each) for each in os.environ.get("FORERUN_CASES", f"0-{USUAL - 1}").split("-")]
    loads, seen, failures = range(bounds[0] // PER_LOAD, bounds[-1] // PER_LOAD + 1), Counter(), []
    for load in loads:
        number = load * PER_LOAD
        with pytest.MonkeyPatch.context() as patch:
            try:
                trial = Trial(load, *KINDS[kind], files, patch, seen)
                for number in range(load * PER_LOAD, (load + 1) * PER_LOAD):  # noqa: B007
                    trial.run_case()
                    seen["cases"] += 1
            except Exception as error:
                error.add_note(f"To repeat it, set FORERUN_CASES={number}.")
                failures.append(error)
    print(dict(sorted(seen.items())))
    if failures:
        raise ExceptionGroup("The promise is broken", failures)
    if seen["cases"] >= USUAL:
        # Fixed chains run the table too, but the planner takes its tokens in too few of these loads.
        rare = ["bigram accepted"] * (kind == "encoder-decoders")
        chats = ["thinking closed"] * (kind != "encoder-decoders")
        events = [*EVENTS, *chats, *(f"{draft} accepted" for draft in KINDS[kind][1])]
        assert [event for event in events if not seen[event] and event not in rare] == []
