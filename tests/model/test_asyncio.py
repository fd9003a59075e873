"""`agenerate` and `astream`: the same replies, and every way of leaving them stops the request."""

import asyncio
import multiprocessing
import signal
import threading
import weakref

import pytest
from support import tiny
from support.server import eventually
from support.tiny import exact

import forerun
from forerun import ForerunError
from forerun.frontend.frontend import Frontend

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
SETTINGS = {"max_tokens": 12, "temperature": 1, "seed": 3, "top_logprobs": 2}


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("endless"), max_position_embeddings=10**6)


@pytest.fixture
def model(endless):
    with forerun.load(endless, threads=1) as model:
        yield model


async def read(stream):
    return [piece async for piece in stream]


def call(model, kind, prompt="hi", **settings):
    return (
        model.agenerate(prompt, **settings)
        if kind == "agenerate"
        else read(model.astream(prompt, **settings))
    )


async def until(test):
    await asyncio.to_thread(eventually, test)


def is_idle(model):
    return model._frontend.load[:2] == (0, 0)


both = pytest.mark.parametrize("kind", ["agenerate", "astream"])


def test_they_give_what_generate_and_stream_give(model):
    async def main():
        async with model.astream(messages := [{"role": "user", "content": "a"}], **SETTINGS) as stream:
            messages.append({"role": "user", "content": "too late"})
            found = await asyncio.gather(read(stream), *(model.agenerate(each, **SETTINGS) for each in "ab"))
        return stream.reply, *found

    reply, pieces, *replies = asyncio.run(main())
    expected = model.generate_many(["a", "b", "a"], **SETTINGS)
    assert [*map(exact, [*replies, reply])] == [*map(exact, expected)]
    assert [(each.text, each.logprobs) for each in pieces] == [
        (each.text, each.logprobs) for each in model.stream("a", **SETTINGS)
    ]


def test_a_reader_that_is_behind_lets_other_tasks_run(model):
    async def main():
        stream = model.astream("hi")
        eventually(lambda: model._frontend._runner._bell)  # its buffer is full
        other = asyncio.create_task(asyncio.Event().wait())
        other.cancel()
        await anext(stream)
        return other.done()

    assert asyncio.run(main())


@both
def test_a_bad_setting_and_a_closed_model_raise(model, kind):
    with pytest.raises(ForerunError, match="did you mean max_tokens"):
        asyncio.run(call(model, kind, max_token=1))

    async def main():
        task = asyncio.create_task(call(model, kind))
        await until(lambda: not is_idle(model))
        model.close()
        await task

    with pytest.raises(ForerunError, match="closed"):
        asyncio.run(main())


@pytest.mark.parametrize("kind", ["agenerate", "astream", "between reads", "aclose", "dropped"])
def test_leaving_cancels_the_request_within_a_round(endless, kind):
    go, rounds = threading.Event(), []
    model = forerun.load(endless, draft=lambda ids: rounds.append(ids) or go.wait(60) * [])

    async def idle_reader():
        stream = model.astream("hi")
        await anext(stream)
        await until(lambda: rounds)
        if kind == "aclose":
            await stream.aclose()
            return stream, await read(stream)
        return None if kind == "dropped" else await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(call(model, kind) if kind in ("agenerate", "astream") else idle_reader())
        await until(lambda: rounds)
        if kind not in ("aclose", "dropped"):
            task.cancel()
        await asyncio.wait([task])
        go.set()
        await until(lambda: is_idle(model))
        return task  # which keeps its traceback

    asyncio.run(main())
    assert len(rounds) == 1


@both
def test_preparing_blocks_nobody_and_can_be_cancelled(model, kind, monkeypatch):
    go, stuck, prepare = threading.Event(), [], Frontend.prepare

    def slow(frontend, prompt, settings):
        if prompt == "slow":
            stuck.append(threading.current_thread())
            go.wait(60)
        return prepare(frontend, prompt, settings)

    async def main():
        tasks = [asyncio.create_task(call(model, kind, "slow")) for _ in range(50)]
        await until(lambda: len(stuck) == 50)
        await call(model, kind, max_tokens=1)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(thread.is_alive() for thread in stuck)

    monkeypatch.setattr(Frontend, "prepare", slow)
    asyncio.run(main())
    go.set()
    for thread in stuck:
        thread.join()
    assert is_idle(model)


@both
def test_closing_the_event_loop_ends_the_request_and_spares_the_model(model, kind):
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    with model._frontend._runner._lock:  # so the task is waiting when its loop closes
        task = loop.create_task(call(model, kind))
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
    thread = eventually(lambda: model._frontend._runner._thread)
    thread.join(60)
    assert (thread.is_alive(), task.done()) == (False, False)
    assert model.generate("hi", max_tokens=1).token_ids


@both
def test_ctrl_c_cancels_the_request(model, kind):
    async def main():
        task = asyncio.create_task(call(model, kind))
        await until(lambda: not is_idle(model))
        signal.raise_signal(signal.SIGINT)
        await task

    with pytest.raises(KeyboardInterrupt) as kept:
        asyncio.run(main())
    assert eventually(lambda: is_idle(model)), kept


def test_a_forked_process_can_start_streams_but_not_read_its_parents(model):
    stream = model.astream("hi")
    eventually(lambda: model._frontend._runner._bell)  # the loop's thread sleeps

    def child():
        assert len(asyncio.run(call(model, "astream", max_tokens=3))) == 3
        with pytest.raises(ForerunError, match="before the process forked"):
            asyncio.run(read(stream))

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_a_stream_does_not_keep_a_closed_models_weights(endless):
    model = forerun.load(endless)
    engine, stream = weakref.ref(model._frontend.engine), model.astream("hi")
    asyncio.run(asyncio.wait_for(anext(stream), 60))
    model.close()
    assert eventually(lambda: engine() is None)


def test_a_draft_function_cannot_await_its_own_model(endless):
    model = forerun.load(endless, draft=lambda ids: asyncio.run(model.agenerate(ids, max_tokens=1)).token_ids)
    with pytest.raises(ForerunError, match="cannot call the model"):
        model.generate("hi")


def test_changing_the_arguments_after_the_call_changes_no_reply(model, monkeypatch):
    changed, prepare = threading.Event(), Frontend.prepare
    messages, bias = [{"role": "user", "content": "Rain?"}], {5: 3.0}
    expected = model.generate(messages, logit_bias=bias, **SETTINGS)
    monkeypatch.setattr(Frontend, "prepare", lambda *given: changed.wait() and prepare(*given))

    async def main():
        stream = model.astream(messages, logit_bias=bias, **SETTINGS)
        messages[0]["content"], bias[5] = "Snow?", 100.0
        changed.set()
        async for _ in stream:
            pass
        return stream.reply

    assert exact(asyncio.run(main())) == exact(expected)
    messages.append(messages)
    with pytest.raises(ForerunError, match="holds itself"):
        asyncio.run(model.agenerate(messages))
