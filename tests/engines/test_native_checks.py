"""The native side refuses every shape and index that does not fit, and stays usable."""

import numpy as np
import pytest

from forerun.engines.cpu._native import Activation, Format, Machine, Matrix, Program

MACHINE = Machine("portable", 2)


def matrix(outputs, inputs, format=Format.F32, machine=MACHINE):
    return Matrix(machine, np.ones((outputs, inputs), np.float32).view(np.uint8), Format.F32, format)


def program():
    made = Program(MACHINE, 3)
    made.embed(matrix(10, 8), False, "x")
    return made


def experts(made, chosen=2, count=8, down=(8, 5)):
    ups, downs = [matrix(5, 8)] * count, [matrix(*down)] * count
    made.experts("x", "x", chosen, True, [1] * count, Activation.SILU, ups, ups, downs, "y")


def floats(*shape):
    return np.zeros(shape, np.float32)


BAD_OPERATIONS = {
    "none has written": lambda p: p.norm("y", [1] * 8, 1e-5, False, "z"),
    "gain": lambda p: p.norm("x", [1] * 7, 1e-5, False, "y"),
    "fit its input": lambda p: p.linear("x", [(matrix(8, 9), "y", False)]),
    "another machine": lambda p: p.linear("x", [(matrix(8, 8, machine=Machine("portable", 1)), "y", False)]),
    "buffer twice": lambda p: p.linear("x", [(matrix(8, 8), "x", False)]),
    "buffer's width": lambda p: p.angles([1.0], 1, "x"),
    "bias": lambda p: p.add_bias("x", [0] * 9),
    "terms of a sum": lambda p: p.add("x", "x", "x"),
    "slice": lambda p: p.slice("x", 5, 4, "y"),
    "angles": lambda p: (p.angles([1.0] * 3, 1, "a"), p.rotate("x", "a", 4)),
    "remembered twice": lambda p: [p.remember(1, "x", "x", 4, None) for _ in range(2)],
    "not been remembered": lambda p: p.attend(0, "x", 1, "y"),
    "keys or values": lambda p: p.remember(0, "x", "x", 3, None),
    "window": lambda p: p.remember(0, "x", "x", 4, 0),
    "every row": lambda p: (p.narrow(), p.convolve("x", [1] * 16)),
    "queries": lambda p: (p.remember(0, "x", "x", 4, 2), p.slice("x", 0, 4, "q"), p.attend(0, "q", 1, "y")),
    "gate": lambda p: (p.angles([1.0], 1, "a"), p.activate(Activation.SILU, "x", "a", "y")),
    "taps": lambda p: p.convolve("x", [1] * 17),
    "delta rule": lambda p: p.delta_rule("x", "x", "x", "x", "x", [1] * 8, 3, False, "y"),
    "scores": lambda p: experts(p, count=7),
    "chosen": lambda p: experts(p, chosen=9),
    "not alike": lambda p: experts(p, down=(9, 5)),
    "rounded from floats": lambda p: Matrix(MACHINE, np.zeros((2, 34), np.uint8), Format.Q8_0, Format.Q4_0),
    "or blocks": lambda p: Matrix(MACHINE, np.zeros((2, 72), np.uint8), Format.Q4_K, Format.Q4_K),
    "vocabularies": lambda p: p.embed(matrix(9, 8), False, "y"),
    "table of positions": lambda p: p.embed(matrix(2, 8), True, "y"),
    "no outputs": lambda p: matrix(0, 8),
    "kept as they are": lambda p: matrix(8, 8, Format.BF16),
    "whole number": lambda p: Matrix(MACHINE, np.zeros((2, 7), np.uint8), Format.F32, Format.F32),
    "context": lambda p: Program(MACHINE, 0),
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
    other = program()
    other.remember(0, "x", "x", 4, None)
    with pytest.raises(ValueError, match="another model"):
        other.run([(cache, [1], [-1], 0)], floats(0, 8))
    made.run([(cache, [1, 2, 3], [-1, 0, 0], 0)], floats(0, 8))
    for path in ([1], [0, 1, 2], [0, 3], [-1]):
        with pytest.raises(ValueError, match="path"):
            cache.keep(path)
    cache.keep([0, 2])
    for length in (-1, 3):
        with pytest.raises(ValueError, match="fork"):
            cache.fork(length)
    assert cache.fork(2).length == 2
