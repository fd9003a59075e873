"""The C++ core refuses every shape and index that does not fit, and stays usable."""

import numpy as np
import pytest

from forerun.engines.cpu._native import Machine, Matrix, Program

MACHINE = Machine("portable", 2)
WRITE = "WriteKV", 0, "x", "x", 4, None


def matrix(outputs, inputs, format="F32", machine=MACHINE):
    return Matrix(machine, np.ones((outputs, inputs), np.float32).view(np.uint8), "F32", format)


def program(source=None, machine=MACHINE):
    made = Program(machine, 3, source)
    made.append("Embed", [matrix(10, 8, machine=machine), "x", False])
    made.append("Output", ["x", "logits"])
    return made


def experts(made, chosen=2, count=8, down=(8, 5), biases=None):
    ups, downs = [matrix(5, 8)] * count, [matrix(*down)] * count
    made.append(
        "Experts", ["x", "x", chosen, True, [1] * count, "silu", ups, ups, downs, "y", *[biases] * 3, None, 1]
    )


def floats(*shape):
    return np.zeros(shape, np.float32)


def appending(*operations):
    return lambda made: [made.append(kind, fields) for kind, *fields in operations]


def attend(queries="x", cross=False, block=False, bias=None, window=None, sinks=None):
    return "Attend", 0, queries, 1, "y", cross, block, bias, window, sinks


def writer(machine=MACHINE):
    made = program(machine=machine)
    appending(WRITE)(made)
    return made


def holding_a_token(made):
    cache = made.open()
    made.run([(cache, [1], [-1], None)], [], [])
    cache.keep([0])
    return cache


BAD_OPERATIONS = {
    "no such operation": appending(("Fold", "x")),
    "number of fields": appending(("Scale", "x")),
    "wrong type": appending(("Scale", "x", [1.0, 2.0])),
    "no such activation": appending(("Activate", "mish", "x", "y", None)),
    "the grid does not fit": lambda p: Matrix(
        MACHINE, np.zeros((1, 66), np.uint8), "IQ2_XXS", "IQ2_XXS", [0]
    ),
    "no such format": lambda p: matrix(8, 8, "TQ1_0"),
    "two inputs": appending(("Input", "y", 8), ("Input", "y", 8)),
    "two outputs": appending(("Output", "x", "logits")),
    "a width": appending(("Input", "y", 0)),
    "none has written": appending(("Norm", "y", [1] * 8, 1e-5, "z", False)),
    "gain": appending(("Norm", "x", [1] * 7, 1e-5, "y", False)),
    "fit its input": appending(("Linear", "x", [(matrix(8, 9), "y", None, False)])),
    "another machine": appending(
        ("Linear", "x", [(matrix(8, 8, machine=Machine("portable", 1)), "y", None, False)])
    ),
    "buffer twice": appending(("Linear", "x", [(matrix(8, 8), "x", None, False)])),
    "buffer's width": appending(("RopeTable", [1.0], 1, "x")),
    "bias": appending(("AddBias", "x", [0] * 9)),
    "terms of a sum": appending(("Add", "x", "x", "x")),
    "slice": appending(("Slice", "x", 5, 4, "y")),
    "RoPE table": appending(("RopeTable", [1.0] * 3, 1, "a"), ("ApplyRope", "x", "a", 4)),
    "KV cache twice": appending(*[("WriteKV", 1, "x", "x", 4, None)] * 2),
    "not written the KV cache": appending(attend()),
    "keys or values": appending(("WriteKV", 0, "x", "x", 3, None)),
    "window": appending(("WriteKV", 0, "x", "x", 4, 0)),
    "queries": appending(("WriteKV", 0, "x", "x", 4, 2), ("Slice", "x", 0, 4, "q"), attend("q")),
    "has not written": appending(WRITE, attend(cross=True, block=True)),
    "window is out of range": appending(WRITE, attend(window=0)),
    "seen whole, as a block": lambda p: appending(attend(cross=True))(program(source=writer())),
    "biases do not fit": appending(WRITE, attend(bias=[0] * 7)),
    "fit the heads": appending(WRITE, attend(bias=[0] * 4)),
    "gate": appending(("RopeTable", [1.0], 1, "a"), ("Activate", "silu", "x", "y", "a")),
    "taps": appending(("Convolve", "x", [1] * 17)),
    "recurrent layer": appending(("DeltaRule", "x", "x", "x", "x", "x", [1] * 8, 3, "y", False)),
    "strengths": appending(("DeltaRule", "x", "x", "x", "x", "x", [1] * 7, 4, "y", False)),
    "skips": appending(("StateSpace", "x", "x", "x", "x", [1] * 8, [1] * 7, 4, "y")),
    "factors": appending(("RopeTable", [1.0], 1, "a"), ("Multiply", "x", "a")),
    "choice": appending(("ChooseBySigmoid", "x", [0] * 8, 9)),
    "scores": lambda p: experts(p, count=7),
    "biases do not fit the experts": lambda p: experts(p, biases=[0] * 40),
    "sinks": appending(WRITE, attend(sinks=[0] * 3)),
    "chosen": lambda p: experts(p, chosen=9),
    "not alike": lambda p: experts(p, down=(9, 5)),
    "rounded from floats": lambda p: Matrix(MACHINE, np.zeros((2, 34), np.uint8), "Q8_0", "Q4_0"),
    "or blocks": lambda p: Matrix(MACHINE, np.zeros((2, 72), np.uint8), "Q4_K", "Q4_K"),
    "vocabularies": appending(("Embed", matrix(9, 8), "y", False)),
    "table of positions": appending(("Embed", matrix(2, 8), "y", True)),
    "no outputs": lambda p: matrix(0, 8),
    "kept as they are": lambda p: matrix(8, 8, "BF16"),
    "whole number": lambda p: Matrix(MACHINE, np.zeros((2, 7), np.uint8), "F32", "F32"),
    "context": lambda p: Program(MACHINE, 0),
    "thread count": lambda p: Machine("portable", 0),
    "instruction set": lambda p: Machine("vax", 1),
    "to no output": lambda p: p.run([(p.open(), [1], [-1], None)], [], [], {0: np.ones(1, bool)}),
    "k is": lambda p: MACHINE.top(floats(2), np.zeros(3, np.int32), floats(3)),
}


@pytest.mark.parametrize("message", BAD_OPERATIONS)
def test_a_bad_operation_is_refused(message):
    with pytest.raises(ValueError, match=message):
        BAD_OPERATIONS[message](program())


@pytest.mark.parametrize(
    ("tokens", "parents", "logits", "message"),
    [
        ([10], [-1], floats(1, 8), "token id"),
        ([-1], [-1], floats(1, 8), "token id"),
        ([1, 1], [-1, 1], floats(1, 8), "earlier row"),
        ([1], [-2], floats(1, 8), "earlier row"),
        ([1, 1], [-1], floats(1, 8), "a token and a parent"),
        ([1], [-1], floats(2, 8), "wanted"),
        ([1], [-1], floats(1, 9), "width"),
        ([1], [-1], floats(1, 16)[:, ::2], "gaps"),
        ([1] * 4, [-1, 0, 1, 2], floats(1, 8), "beyond the context"),
    ],
)
def test_a_bad_pass_is_refused_and_leaves_no_row_behind(tokens, parents, logits, message):
    made = program()
    first, second = made.open(), made.open()
    with pytest.raises(ValueError, match=message):
        made.run([(first, [1], [-1], None), (second, tokens, parents, None)], [], [(1, "logits", logits)])
    for cache in (first, second):
        with pytest.raises(ValueError, match="path"):
            cache.keep([0])


def test_bad_uses_of_a_cache_are_refused():
    made = program()
    cache = made.open()
    with pytest.raises(ValueError, match="twice"):
        made.run([(cache, [1], [-1], None)] * 2, [], [])
    with pytest.raises(ValueError, match="another model"):
        writer().run([(cache, [1], [-1], None)], [], [])
    made.run([(cache, [1, 2, 3], [-1, 0, 0], None)], [], [])
    for path in ([1], [0, 1, 2], [0, 3], [-1]):
        with pytest.raises(ValueError, match="path"):
            cache.keep(path)
    cache.keep([0, 2])
    for length in (-1, 3):
        with pytest.raises(ValueError, match="fork"):
            cache.fork(length)
    assert cache.fork(2).length == 2


def test_cross_attention_refuses_a_source_that_is_missing_empty_closed_or_foreign():
    source = writer()
    made = program(source)
    appending(attend(cross=True, block=True))(made)
    cache, closed = made.open(), holding_a_token(source)
    closed.close()
    foreign = [holding_a_token(each) for each in (program(), writer(Machine("portable", 1)))]
    for bad in (None, source.open(), closed, *foreign):
        with pytest.raises(ValueError, match="the source is empty, or does not fit"):
            made.run([(cache, [1], [-1], bad)], [], [])
    with pytest.raises(ValueError, match="does not fit the graph's cross-attention"):
        source.run([(source.open(), [1], [-1], holding_a_token(source))], [], [])
    made.run([(cache, [1], [-1], holding_a_token(source))], [], [])
    cache.keep([0])
    assert cache.length == 1


def test_a_block_that_branches_is_refused_and_leaves_no_row_behind():
    made = writer()
    appending(attend(block=True), ("Output", "y", "attention"))(made)
    cache = made.open()
    with pytest.raises(ValueError, match="must form a chain"):
        made.run([(cache, [1, 2, 3], [-1, 0, 0], None)], [], [(0, "attention", floats(3, 8))])
    with pytest.raises(ValueError, match="path"):
        cache.keep([0])
