"""T5 and BART through the public names. The cpu engine answers as the transformers engine does."""

import json
import subprocess
import sys
from functools import cache

import pytest
from support import encoder_decoders, tiny
from support.architectures import reference

import forerun
from forerun.errors import ContextError, ForerunError

TEXT = "the ab, yes. no 12"
KINDS = ["flan", "bart"]
CALLS = {
    "greedy": {},
    "sampled": {"temperature": 0.9, "seed": 4},
    "beams": {"num_beams": 3},
    "drafted beams": {"num_beams": 3, "draft_tokens": 2},
    "prediction": {"prediction": "the ab yes"},
    "penalties": {"repetition_penalty": 1.5, "min_tokens": 9},
    "schema": {"schema": {"enum": ["yes", "no"]}},
    "special tokens": {"skip_special_tokens": False},
}


@cache
def loaded(kind, engine="auto", **options):
    options = {"draft": "lookup", "threads": 1, "context_length": 60} | options
    return forerun.load(encoder_decoders.saved(kind), engine=engine, **options)


def seen(reply):
    return reply.token_ids, reply.text, reply.finish_reason, reply.stats.prompt_tokens


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", KINDS)
def test_both_engines_give_the_same_reply(kind, call):
    ours, theirs = (
        loaded(kind, engine).generate(TEXT, max_tokens=12, **CALLS[call])
        for engine in ("cpu", "transformers")
    )
    assert seen(ours) == seen(theirs)


@pytest.mark.parametrize("kind", KINDS)
def test_lists_streams_scores_and_stop_strings_agree_with_generate(kind):
    model, settings = loaded(kind), {"max_tokens": 20, "logprobs": True, "temperature": 1, "seed": 1}
    settings["skip_special_tokens"] = False
    prompts = [TEXT, "", TEXT, [5, 6, 7], *(f"a {i}" for i in range(70))]
    replies = model.generate_many(prompts, **settings)
    for prompt, reply in [*zip(prompts, replies, strict=True)][::9]:
        assert tiny.exact(reply) == tiny.exact(model.generate(prompt, **settings))
    whole = replies[0]
    assert "".join(piece.text for piece in model.stream(TEXT, **settings)) == whole.text
    assert model.score(TEXT, whole.token_ids) == whole.logprobs
    stop = whole.text[3:5]
    assert model.generate(TEXT, stop=stop, **settings).text == whole.text.partition(stop)[0]


@pytest.mark.parametrize("engine", ["cpu", "transformers"])
@pytest.mark.parametrize(("kind", "longest"), [("flan", 60), ("bart", 500)])
def test_the_encoder_and_the_decoder_each_have_their_limit(kind, longest, engine):
    model = loaded(kind, engine)
    reply = model.generate([5] * longest, ignore_eos=True)
    assert (reply.stats.prompt_tokens, len(reply.token_ids), reply.finish_reason) == (longest, 59, "length")
    with pytest.raises(ContextError, match=f"{longest + 1} tokens, and the encoder reads {longest}"):
        model.generate([5] * (longest + 1))
    with pytest.raises(ForerunError, match="The prompt is empty"):
        model.generate([])
    assert model.tokenize([{"role": "user", "content": "the ab"}]) == model.tokenize("the ab")


@pytest.mark.parametrize("beams", [1, 4])
def test_the_generation_config_holds(tmp_path, beams):
    rules = {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "min_length": 9, "no_repeat_ngram_size": 2}
    rules |= {"num_beams": beams, "length_penalty": 2.0, "early_stopping": True}
    path = encoder_decoders.edited("bart", tmp_path) / "generation_config.json"
    path.write_text(json.dumps({"decoder_start_token_id": 2, "eos_token_id": 2, "max_length": 25} | rules))
    model = forerun.load(tmp_path, engine="cpu", draft="quantized", threads=1)
    expected = reference(encoder_decoders.original("bart"), model.tokenize(TEXT), 24, **rules)
    assert [model.generate(TEXT, draft_tokens=n).token_ids for n in (0, 3)] == [expected] * 2


@pytest.mark.parametrize(
    "constraint", [{"choices": ["ab", "cd"]}, {"regex": "ab|cd"}, {"schema": {"const": 1}}]
)
def test_a_constrained_answer_follows_the_forced_first_token(tmp_path, constraint):
    path = encoder_decoders.edited("bart", tmp_path) / "generation_config.json"
    path.write_text(json.dumps({"decoder_start_token_id": 2, "eos_token_id": 2, "forced_bos_token_id": 0}))
    model = forerun.load(tmp_path, engine="cpu", draft="lookup", threads=1)
    reply = model.generate(TEXT, logprobs=True, **constraint)
    assert reply.text.strip() in ("ab", "cd", "1")
    assert reply.logprobs == model.score(TEXT, [0, *reply.token_ids])[1:]


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("engines", [("cpu", "transformers"), ("transformers", "cpu")], ids="-".join)
def test_an_encoder_decoder_drafts_for_one_on_the_other_engine(engines, beams):
    name, theirs = encoder_decoders.saved("bart"), encoder_decoders.original("bart")
    theirs = type(theirs).from_pretrained(name)
    target, draft = (name if engine == "cpu" else theirs for engine in engines)
    model = forerun.load(target, draft=draft, threads=1)
    plain, drafted = (model.generate(TEXT, max_tokens=12, num_beams=beams, draft_tokens=n) for n in (0, 3))
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.accepted > 0


def test_no_call_needs_torch_or_transformers():
    program = """
import sys, forerun
sys.modules["torch"] = sys.modules["transformers"] = None
for name in sys.argv[1:]:
    for quantize in (None, "int8", "int4"):
        model = forerun.load(name, quantize=quantize, threads=1)
        print(model.generate("the ab", max_tokens=5, num_beams=2).token_ids)
        model.generate("the ab", max_tokens=5, schema={"type": "integer"})
        model.score("the ab", "yes")
"""
    names = [str(encoder_decoders.saved(kind)) for kind in KINDS]
    done = subprocess.run([sys.executable, "-c", program, *names], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = [loaded(kind).generate("the ab", max_tokens=5, num_beams=2).token_ids for kind in KINDS]
    assert [*map(json.loads, done.stdout.splitlines()[::3])] == expected


@pytest.mark.parametrize("options", [{"cache_gb": 0.002}, {"cache_gb": 0.01, "context_length": 10**6}])
def test_little_memory_limits_the_prompt_and_the_reply_alike(options):
    model = forerun.load(encoder_decoders.saved("flan"), draft="lookup", threads=1, **options)
    longest = model.context_length
    assert 100 < longest < options.get("context_length", 4096)
    assert model.generate([5] * longest, max_tokens=2, ignore_eos=True).stats.prompt_tokens == longest
    with pytest.raises(ContextError, match=str(longest)):
        model.generate([5] * (longest + 1))
