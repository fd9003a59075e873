"""The native side refuses every shape and index that does not fit, and stays usable."""

import numpy as np
import pytest

from forerun.engines.cpu._native import Format, Machine, Matrix, Program

MACHINE = Machine("portable", 2)


def matrix(outputs, inputs, format=Format.F32, machine=MACHINE):
    return Matrix(machine, np.ones((outputs, inputs), np.float32).view(np.uint8), Format.F32, format)


def program(heads=2):
    made = Program(MACHINE, 1, heads, 4, 3)
    made.embed(matrix(10, 8), "x")
    return made


def floats(*shape):
    return np.zeros(shape, np.float32)


BAD_OPERATIONS = {
    "none has written": lambda p: p.rms_norm("y", floats(8), 1e-5, "z"),
    "gain": lambda p: p.rms_norm("x", floats(7), 1e-5, "y"),
    "fit its input": lambda p: p.linear("x", [(matrix(8, 9), "y", False)]),
    "another machine": lambda p: p.linear("x", [(matrix(8, 8, machine=Machine("portable", 1)), "y", False)]),
    "buffer twice": lambda p: p.linear("x", [(matrix(8, 8), "x", False)]),
    "buffer's width": lambda p: p.angles([1.0], "x"),
    "bias": lambda p: p.add_bias("x", floats(9)),
    "angles": lambda p: (p.angles([1.0] * 3, "a"), p.rotate("x", "a")),
    "layer is": lambda p: p.remember(1, "x", "x"),
    "layer is out": lambda p: p.attend(-1, "x", 1, "y"),
    "keys or values": lambda p: program(heads=3).remember(0, "x", "x"),
    "remembered": lambda p: (p.narrow(), p.remember(0, "x", "x")),
    "queries": lambda p: program(heads=3).attend(0, "x", 1, "y"),
    "gate": lambda p: (p.angles([1.0], "a"), p.silu_gate("x", "a", "y")),
    "cannot be quantized": lambda p: p.embed(matrix(10, 8, Format.Q8), "y"),
    "no outputs": lambda p: matrix(0, 8),
    "kept as they are": lambda p: matrix(8, 8, Format.BF16),
    "whole number": lambda p: Matrix(MACHINE, np.zeros((2, 7), np.uint8), Format.F32, Format.F32),
    "cache's size": lambda p: Program(MACHINE, 0, 1, 1, 1),
    "thread count": lambda p: Machine("portable", 0),
    "instruction set": lambda p: Machine("vax", 1),
    "k is": lambda p: MACHINE.top(floats(2), np.zeros(3, np.int32), floats(3)),
}


@pytest.mark.parametrize("message", BAD_OPERATIONS)
def test_a_bad_operation_is_refused(message):
    with pytest.raises(ValueError, match=message):
        BAD_OPERATIONS[message](program())


@pytest.mark.parametrize(
    ("tokens", "parents", "wanted", "shape", "message"),
    [
        ([10], [-1], 1, (1, 8), "token id"),
        ([-1], [-1], 1, (1, 8), "token id"),
        ([1, 1], [-1, 1], 1, (1, 8), "earlier row"),
        ([1], [-2], 1, (1, 8), "earlier row"),
        ([1, 1], [-1], 1, (1, 8), "a token and a parent"),
        ([1], [-1], 2, (2, 8), "wanted"),
        ([1], [-1], 1, (1, 9), "shape"),
        ([1], [-1], 1, (0, 8), "shape"),
        ([1] * 4, [-1, 0, 1, 2], 1, (1, 8), "beyond the context"),
    ],
)
def test_a_bad_pass_is_refused_and_leaves_no_row_behind(tokens, parents, wanted, shape, message):
    made = program()
    first, second = made.open(), made.open()
    with pytest.raises(ValueError, match=message):
        made.run([(first, [1], [-1], 0), (second, tokens, parents, wanted)], floats(*shape))
    for cache in (first, second):
        with pytest.raises(ValueError, match="path"):
            cache.keep([0])


def test_bad_uses_of_a_cache_are_refused():
    made = program()
    cache = made.open()
    with pytest.raises(ValueError, match="twice"):
        made.run([(cache, [1], [-1], 0)] * 2, floats(0, 8))
    with pytest.raises(ValueError, match="another model"):
        program(heads=1).run([(cache, [1], [-1], 0)], floats(0, 8))
    made.run([(cache, [1, 2, 3], [-1, 0, 0], 0)], floats(0, 8))
    for path in ([1], [0, 1, 2], [0, 3], [-1]):
        with pytest.raises(ValueError, match="path"):
            cache.keep(path)
    cache.keep([0, 2])
    for length in (-1, 3):
        with pytest.raises(ValueError, match="fork"):
            cache.fork(length)
    assert cache.fork(2).length == 2
