"""From a graph to a native program, one weight at a time."""

import math
from collections.abc import Callable
from typing import assert_never
from weakref import WeakValueDictionary

from forerun.engines.cpu import _native
from forerun.models import graph as op
from forerun.models.derived import floats
from forerun.models.graph import Bits

_STORED = {"float32": _native.Format.F32, "float16": _native.Format.F16, "uint16": _native.Format.BF16}
_QUANTIZED = {8: _native.Format.Q8, 4: _native.Format.Q4}
# So that a model and its quantized copy share their tables. A matrix keeps its machine, and so its id, alive.
_packed: WeakValueDictionary[tuple[int, op.Weight, Bits], _native.Matrix] = WeakValueDictionary()


def packed_bytes(weight: op.Weight, bits: Bits) -> int:
    """A quantized group of 32 has a 16-bit scale."""
    return weight.nbytes if bits is None else math.prod(weight.shape) * (2 * bits + 1) // 16


def missing_bytes(graph: op.Graph, machine: _native.Machine, bits: Bits) -> int:
    """What lowering this graph would add to the memory in use."""
    return sum(
        packed_bytes(*entry) for entry in _weights(graph, bits) if (id(machine), *entry) not in _packed
    )


def _weights(graph: op.Graph, bits: Bits) -> list[tuple[op.Weight, Bits]]:
    """A weight is in memory twice while it is packed, so the largest, the vocabulary's, go first."""
    experts = [weight for each in graph.mixtures for weight in each.matrices()]
    entries: list[tuple[op.Weight, Bits]] = [(table, None) for table in graph.tables]
    entries += [(weight, bits) for weight in [*graph.matrices, *experts]]
    return sorted(dict.fromkeys(entries), key=lambda entry: entry[0].shape[0] != graph.vocab_size)


def _pack(weight: op.Weight, machine: _native.Machine, bits: Bits) -> _native.Matrix:
    array = weight.read()
    stored = _STORED[array.dtype.name]
    return _native.Matrix(machine, array.view("uint8"), stored, _QUANTIZED[bits] if bits else stored)


def _values(weight: op.Weight) -> list[float]:
    """Of a matrix, column by column."""
    values: list[float] = floats(weight).T.ravel().tolist()
    return values


def lower(
    graph: op.Graph, machine: _native.Machine, bits: Bits, advance: Callable[[int], None]
) -> _native.Program:
    """`advance` hears of each matrix's share of `missing_bytes` when it has been packed."""
    held = {}
    for weight, form in _weights(graph, bits):
        if (matrix := _packed.get((id(machine), weight, form))) is None:
            matrix = _packed[id(machine), weight, form] = _pack(weight, machine, form)
            advance(packed_bytes(weight, form))
        held[weight, form] = matrix

    program = _native.Program(machine, graph.context_length)
    for operation in graph.operations:
        match operation:
            case op.Embed(table, out, by_position):
                program.embed(held[table, None], by_position, out)
            case op.Norm(x, gain, epsilon, out, centered):
                program.norm(x, _values(gain), epsilon, centered, out)
            case op.AddBias(x, bias):
                program.add_bias(x, _values(bias))
            case op.Scale(x, factor):
                program.scale(x, factor if isinstance(factor, float | int) else _values(factor)[0])
            case op.Add(x, to, times):
                program.add(x, times, to)
            case op.Slice(x, first, width, out):
                program.slice(x, first, width, out)
            case op.Activate(function, x, out, times):
                program.activate(_native.Activation[function.upper()], x, times, out)
            case op.Linear(x, projections):
                program.linear(x, [(held[each.weight, bits], each.out, each.add) for each in projections])
                for each in projections:
                    if each.bias is not None:
                        program.add_bias(each.out, _values(each.bias))
            case op.Experts(x, scores, chosen, normalize, scales, function, gates, ups, downs, out):
                gate, up, down = ([held[weight, bits] for weight in part] for part in (gates, ups, downs))
                activation = _native.Activation[function.upper()]
                program.experts(
                    x, scores, chosen, normalize, _values(scales), activation, gate, up, down, out
                )
            case op.Angles(frequencies, gain, out):
                program.angles(frequencies, gain, out)
            case op.Rotate(x, angles, head_size):
                program.rotate(x, angles, head_size)
            case op.Remember(layer, keys, values, head_size, window):
                program.remember(layer, keys, values, head_size, window)
            case op.Attend(layer, queries, scale, out):
                program.attend(layer, queries, scale, out)
            case op.Convolve(x, weights):
                program.convolve(x, _values(weights))
            case op.DeltaRule(queries, keys, values, steps, strengths, rates, key_size, out):
                program.delta_rule(queries, keys, values, steps, strengths, _values(rates), key_size, out)
            case op.Narrow():
                program.narrow()
            case _:
                assert_never(operation)
    return program
