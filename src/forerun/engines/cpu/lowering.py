"""From a graph to a native program, one weight at a time."""

import math
from collections.abc import Callable
from functools import cache
from typing import Literal, assert_never

import numpy as np
from numpy.typing import NDArray

from forerun.engines.cpu import _native
from forerun.models import graph as op

Bits = Literal[4, 8] | None
"""How far a drafter's matrices are quantized. None keeps them as they are stored."""

_STORED = {"float32": _native.Format.F32, "float16": _native.Format.F16, "uint16": _native.Format.BF16}
_QUANTIZED = {8: _native.Format.Q8, 4: _native.Format.Q4}


def packed_bytes(weight: op.Weight, bits: Bits) -> int:
    """A quantized group of 32 has a 16-bit scale."""
    return weight.nbytes if bits is None else math.prod(weight.shape) * (2 * bits + 1) // 16


def resident_bytes(graph: op.Graph, bits: Bits) -> int:
    packed = {(weight, bits) for weight in graph.matrices} | {(table, None) for table in graph.tables}
    return sum(packed_bytes(*entry) for entry in packed)


def _floats(weight: op.Weight) -> NDArray[np.float32]:
    array = weight.read()
    return (
        (array.astype(np.uint32) << 16).view(np.float32)
        if array.dtype == np.uint16
        else array.astype(np.float32)
    )


def lower(
    graph: op.Graph, machine: _native.Machine, bits: Bits, advance: Callable[[int], None]
) -> _native.Program:
    """`advance` hears of each matrix's share of `resident_bytes` when it has been packed."""

    @cache
    def matrix(weight: op.Weight, bits: Bits) -> _native.Matrix:
        array = weight.read()
        stored = _STORED[array.dtype.name]
        packed = _native.Matrix(machine, array.view(np.uint8), stored, _QUANTIZED[bits] if bits else stored)
        advance(packed_bytes(weight, bits))
        return packed

    program = _native.Program(machine, graph.layers, graph.kv_heads, graph.head_size, graph.context_length)
    for operation in graph.operations:
        match operation:
            case op.Embed(table, out):
                program.embed(matrix(table, None), out)
            case op.RmsNorm(x, gain, epsilon, out):
                program.rms_norm(x, _floats(gain), epsilon, out)
            case op.Linear(x, projections):
                program.linear(x, [(matrix(each.weight, bits), each.out, each.add) for each in projections])
                for each in projections:
                    if each.bias is not None:
                        program.add_bias(each.out, _floats(each.bias))
            case op.Angles(frequencies, out):
                program.angles(frequencies, out)
            case op.Rotate(x, angles):
                program.rotate(x, angles)
            case op.Remember(layer, keys, values):
                program.remember(layer, keys, values)
            case op.Narrow():
                program.narrow()
            case op.Attend(layer, queries, scale, out):
                program.attend(layer, queries, scale, out)
            case op.SiluGate(gate, up, out):
                program.silu_gate(gate, up, out)
            case _:
                assert_never(operation)
    return program
