"""`generate_many`: samples, each prompt's own settings, errors that name their prompt, and Ctrl-C."""

import signal
import threading

import pytest
from support import encoder_decoders, families, tiny
from support.tiny import exact

import forerun
from forerun import ForerunError
from forerun.engines.cpu.engine import CpuEngine
from forerun.errors import ContextError

SAMPLED = {"temperature": 1, "seed": 1, "max_tokens": 6, "logprobs": True}


@pytest.fixture(scope="module")
def model(target):
    with forerun.load(target, threads=1) as model:
        yield model


def test_a_prompts_samples_lie_in_a_row_differ_and_start_with_the_reply_of_generate(model):
    replies = [*map(exact, model.generate_many(["a", "b"], n=3, **SAMPLED))]
    assert len({str(reply) for reply in replies}) == 6
    assert replies[::3] == [exact(model.generate(prompt, **SAMPLED)) for prompt in "ab"]
    assert replies[3:] == [*map(exact, model.generate_many(["b"], n=5, **SAMPLED))][:3]


def test_samples_without_a_seed_come_again_from_the_one_that_they_report(model):
    first = model.generate_many(["a"], n=3, **SAMPLED | {"seed": None})
    again = model.generate_many(["a"], n=3, **SAMPLED | {"seed": first[2].seed})
    assert [*map(exact, first)] == [*map(exact, again)]


@pytest.mark.parametrize("name", ["llama3", "mistral", "qwen3.5"])
@pytest.mark.parametrize("length", [5, 80, 150])
def test_samples_share_one_prefill(name, length, monkeypatch):
    model, rows, run = forerun.load(families.saved(name), draft="lookup", threads=1), [], CpuEngine.run

    def counted(engine, batch):
        rows.extend(len(each.tokens) - each.wanted for each in batch)
        return run(engine, batch)

    monkeypatch.setattr(CpuEngine, "run", counted)
    model.generate_many([list(range(length))], n=20, **SAMPLED)
    assert sum(rows) == length - 1


def test_samples_share_one_pass_of_the_encoder():
    model = forerun.load(encoder_decoders.saved(next(iter(encoder_decoders.FORMS))), draft="lookup")
    replies = model.generate_many([[5] * 9], n=4, **SAMPLED)
    assert [reply.stats.cached_tokens for reply in replies] == [0, 9, 9, 9]


def test_a_prompts_own_settings_overrule_those_of_the_call(model):
    own = [{"temperature": 0, "max_tokens": 3}, {}, {"seed": 2, "temperature": None}]
    found = model.generate_many(iter("aab"), n=2, per_prompt=own, **SAMPLED)
    merged = [SAMPLED | own[0], SAMPLED, SAMPLED | {"seed": 2}]
    alone = [model.generate_many([prompt], n=2, **each) for prompt, each in zip("aab", merged, strict=True)]
    assert [*map(exact, found)] == [exact(reply) for replies in alone for reply in replies]


def test_a_generator_may_reuse_one_list_for_its_prompts(model):
    def growing(ids):
        for token in (1, 2):
            ids.append(token)
            yield ids

    assert [reply.stats.prompt_tokens for reply in model.generate_many(growing([]), max_tokens=1)] == [1, 2]


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        (["a", "b", ""], {"n": 2}, r"prompts\[2]: .*empty"),
        (["a", "b"], {"per_prompt": [{}, {"top_p": 2}]}, r"prompts\[1]: top_p is 2"),
        (["a", "b"], {"per_prompt": [{}, 0.5]}, r"prompts\[1]: .*a mapping of settings"),
        (["a", "b"], {"per_prompt": [{}]}, r"prompts\[1]: per_prompt has a length of 1"),
        (["a"], {"per_prompt": [{}, {}]}, r"prompts\[1]: per_prompt has a length of 2"),
        (["a"], {"per_prompt": {"seed": 1}}, "per_prompt is"),
        (["a"], {"top_p": 2}, "top_p is 2"),
        (["a"], {"n": 0}, "n is 0"),
        (["a"], {"n": True}, "n is True"),
        (["a"], {"n": 10**9}, "n is .* to 65536"),
        (["a"], {"progress": "yes"}, "progress is"),
    ],
)
def test_an_error_says_what_is_bad_before_anything_runs(model, monkeypatch, prompts, settings, message):
    monkeypatch.setattr(model._frontend, "submit", None)
    with pytest.raises(ForerunError, match=f"^{message}"):
        model.generate_many(prompts, **settings)


def test_an_error_keeps_its_class_and_one_prompt_alone_gets_no_number(model):
    with pytest.raises(ContextError, match=r"^prompts\[0]: The prompt"):
        model.generate_many([[1] * 400])
    with pytest.raises(ContextError, match=r"^The prompt"):
        model.generate([1] * 400)


@pytest.mark.parametrize("ending", [KeyboardInterrupt, ZeroDivisionError])
def test_ctrl_c_or_an_error_keeps_the_finished_replies(tmp_path, ending):
    reader = threading.get_ident()

    def guess(ids):
        if len(ids) == 20 and ending is ZeroDivisionError:
            raise ending
        if len(ids) == 20:
            signal.pthread_kill(reader, signal.SIGINT)
        return []

    model = forerun.load(tiny.save(tmp_path, max_position_embeddings=10**6), draft=guess, threads=1)
    own = [{"max_tokens": 2}, {}, {"max_tokens": 3}]
    with pytest.raises(BaseException, match="2 of 3 replies had finished") as caught:
        model.generate_many([[1], [2], [3]], per_prompt=own, draft_tokens=1)
    first, unfinished, last = caught.value.replies
    assert (unfinished, len(first.token_ids)) == (None, 2)
    assert exact(last) == exact(model.generate([3], max_tokens=3))
    assert caught.type is ending or isinstance(caught.value.__cause__, ending)
    assert ("prompts[1]" in f"{caught.value} {caught.value.__notes__}") == (ending is ZeroDivisionError)


def test_the_bar_counts_replies_on_stderr_and_only_if_asked(model, capsys):
    model.generate_many(list("abc"), max_tokens=2)
    assert capsys.readouterr() == ("", "")
    model.generate_many(list("abc"), n=2, max_tokens=2, progress=True)
    out, err = capsys.readouterr()
    assert (out, "6/6" in err) == ("", True)


def test_ctrl_c_during_the_checks_has_replies_too(model):
    def prompts():
        yield "a"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as raised:
        model.generate_many(prompts())
    assert raised.value.replies == []
