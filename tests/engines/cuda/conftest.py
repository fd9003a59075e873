from dataclasses import replace

import numpy as np
import pytest
from support import gpu
from triton.runtime import interpreter

from forerun.engines.cuda.kernels import attention


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """Spares it two chores that change no result, and take over half of its time.

    It computes checks for overflow that it then ignores, and patches the language again at each inner call.
    """
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    patching = interpreter.InterpretedFunction.__call__

    def call(function, *arguments, **named):
        if function.fn in function.rewritten_fn:
            return function.rewrite()(*arguments, **named)
        return patching(function, *arguments, **named)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)


@pytest.fixture(autouse=True)
def dot_in_float64(monkeypatch):
    """A tensor core sums every row alike. The interpreter calls BLAS, which on a Zen 1 goes by a row's place.

    In float64, the order of summing products of 16-bit floats hardly ever reaches the float32 result.
    """

    def dot(builder, a, b, sums, *precision):
        exact = np.matmul(a.data, b.data, dtype=np.float64) + sums.data
        return interpreter.TensorHandle(exact.astype(sums.data.dtype), sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@pytest.fixture(autouse=True)
def few_splits(monkeypatch, request):
    """In the interpreter, short contexts then give a split several blocks, and far fewer programs run."""
    if gpu.INTERPRETED and "every_split" not in request.node.name:
        monkeypatch.setattr(attention, "_MOST_SPLITS", 2)
