"""A stream that is left early has the reply of what was read."""

import asyncio
from dataclasses import replace
from itertools import islice

import pytest
from support import scripted, tiny
from support.server import eventually

import forerun

SAMPLED = {"temperature": 1, "logprobs": True}


def untimed(stats):
    return replace(stats, prompt_seconds=0, decode_seconds=0, cached_tokens=0)


@pytest.mark.parametrize("read", [0, 1, 2, 5, 6])
def test_the_statistics_end_at_the_last_piece_read_though_the_loop_is_ahead(target, read):
    truth = forerun.load(target).generate([1, 2], max_tokens=20).token_ids
    model = forerun.load(target, draft=tiny.oracle(2, truth))
    with model.stream([1, 2], max_tokens=20, draft_tokens=3) as stream:
        eventually(lambda: stream._handle.finished)
        pieces = list(islice(stream, read))
    reply, stats = stream.reply, stream.reply.stats
    assert (reply.token_ids, reply.text) == (truth[:read], "".join(piece.text for piece in pieces))
    # The first token comes with the prefill, and each later pass gives three draft tokens and one more.
    passes, accepted = {0: (0, 0), 1: (0, 0), 2: (1, 1), 5: (1, 3), 6: (2, 4)}[read]
    assert (stats.prompt_tokens, stats.new_tokens, stats.accepted) == (2, read, accepted)
    assert (stats.target_passes, stats.drafted) == (passes, 3 * passes)
    assert (stats.prompt_seconds > 0, stats.decode_seconds > 0) == (read > 0, read > 1)
    assert reply.finish_reason == "unfinished"


def test_its_seed_gives_the_same_tokens_again_and_looking_does_not_end_the_stream(target):
    model = forerun.load(target)
    stream = model.stream("hi", max_tokens=9, **SAMPLED)
    list(islice(stream, 4))
    early = stream.reply
    whole = model.generate("hi", max_tokens=9, seed=early.seed, **SAMPLED)
    assert (len(list(stream)), tiny.exact(stream.reply)) == (5, tiny.exact(whole))
    assert (early.token_ids, early.logprobs) == (whole.token_ids[:4], whole.logprobs[:4])


def test_an_async_stream_has_one_too_unless_its_request_was_refused(target):
    model = forerun.load(target)

    async def leave(stream):
        async with stream:
            await anext(stream)
        return stream.reply

    reply = asyncio.run(leave(model.astream("hi", seed=7)))
    assert (reply.seed, len(reply.token_ids)) == (7, 1)
    with pytest.raises(forerun.ForerunError, match="empty"):
        asyncio.run(leave(refused := model.astream("")))
    with pytest.raises(forerun.ForerunError, match="no reply"):
        _ = refused.reply


def test_the_thinking_and_the_calls_add_up_to_those_of_the_whole_reply(tmp_path):
    model, settings = forerun.load(scripted.save(tmp_path)), {"tools": [scripted.WEATHER], "speculate": False}
    whole = model.generate("Rain?", seed=1, **settings)
    stream = model.stream("Rain?", seed=1, **settings)
    list(islice(stream, len(whole.token_ids)))
    assert whole.reasoning
    assert untimed(stream.reply.stats) == untimed(whole.stats)
    assert replace(stream.reply, finish_reason="tool_calls", stats=whole.stats) == whole
