from dataclasses import replace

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
def few_splits(monkeypatch, request):
    """In the interpreter, short contexts then give a split several blocks, and far fewer programs run."""
    if gpu.INTERPRETED and "every_split" not in request.node.name:
        monkeypatch.setattr(attention, "_MOST_SPLITS", 2)
