"""From a graph to a native program, one weight at a time."""

import math
from collections.abc import Callable
from typing import assert_never
from weakref import WeakValueDictionary

from forerun.engines.cpu import _native
from forerun.models import graph as op
from forerun.models.derived import constant, finite_floats, floats
from forerun.models.finite import is_finite, not_finite
from forerun.models.graph import Bits

Entry = tuple[op.Weight, str]
"""A matrix, and the type that it has in memory."""

# Each type with its bytes for 32 weights.
_ROUNDED = {8: ("Q8_0", 34), 5: ("Q5_0", 22), 4: ("Q4_0", 18)}
_WORTH_ROUNDING = 1.25  # times the bytes that it would leave
# So that a model and its quantized copy share their tables. A matrix keeps its machine, and so its id, alive.
_packed: WeakValueDictionary[tuple[int, op.Weight, str], _native.Matrix] = WeakValueDictionary()


def pass_bytes(graph: op.Graph, bits: Bits) -> int:
    types = _matrix_types(graph, bits)
    return sum(_bytes(weight, types[weight]) for weight in graph.matrices)


def missing_bytes(graph: op.Graph, machine: _native.Machine, bits: Bits) -> int:
    """What lowering this graph would add to the memory in use."""
    return sum(_bytes(*entry) for entry in _entries(graph, bits) if (id(machine), *entry) not in _packed)


def _bytes(weight: op.Weight, dtype: str) -> int:
    if dtype == weight.dtype:
        return weight.nbytes
    return math.prod(weight.shape) * dict(_ROUNDED.values())[dtype] // 32


def _type(weight: op.Weight, bits: Bits) -> str:
    if bits is None or weight.nbytes < _WORTH_ROUNDING * _bytes(weight, _ROUNDED[bits][0]):
        return weight.dtype
    return _ROUNDED[bits][0]


def _table_type(graph: op.Graph, table: op.Weight) -> str:
    return _type(table, graph.bits and 8)


def _matrix_types(graph: op.Graph, bits: Bits) -> dict[op.Weight, str]:
    """`bits` are a drafter's. A target's output layer keeps 8 bits, and every router all of its own."""
    scores = {mixture.scores for mixture in graph.mixtures}
    types = {
        weight: _type(weight, bits or graph.bits) for each in graph.mixtures for weight in each.matrices()
    }
    for each in graph.projections:
        if bits is None and each.weight.shape[0] == graph.vocab_size:
            types[each.weight] = _table_type(graph, each.weight)
        else:
            types[each.weight] = _type(each.weight, None if each.out in scores else bits or graph.bits)
    return types


def _entries(graph: op.Graph, bits: Bits) -> list[Entry]:
    """A weight is in memory twice while it is packed, so the largest, the vocabulary's, go first."""
    entries = [(table, _table_type(graph, table)) for table in graph.tables]
    entries += _matrix_types(graph, bits).items()
    return sorted(dict.fromkeys(entries), key=lambda entry: entry[0].shape[0] != graph.vocab_size)


def _pack(weight: op.Weight, dtype: str, machine: _native.Machine, *, drafts: bool) -> _native.Matrix:
    rounded = dtype != weight.dtype
    if rounded and weight.dtype in op.BLOCK_TYPES:
        weight = constant(floats(weight))
    rows = weight.read()
    matrix = _native.Matrix(machine, rows.view("uint8"), _native.Format[weight.dtype], _native.Format[dtype])
    # Rounding turns a NaN into a number, and nothing judges a drafter's logits.
    # Packing has just mapped the pages, so the check costs least here.
    if (rounded or drafts) and not is_finite(rows, weight.dtype, machine.threads):
        raise not_finite()
    return matrix


def _values(weight: op.Weight) -> list[float]:
    """Of a matrix, column by column."""
    values: list[float] = finite_floats(weight).T.ravel().tolist()
    return values


def lower(
    graph: op.Graph, machine: _native.Machine, bits: Bits, advance: Callable[[int], None]
) -> _native.Program:
    """`advance` hears of each matrix's share of `missing_bytes` when it has been packed."""
    held = {}
    for entry in _entries(graph, bits):
        if (matrix := _packed.get((id(machine), *entry))) is None:
            matrix = _packed[id(machine), *entry] = _pack(*entry, machine, drafts=bits is not None)
            advance(_bytes(*entry))
        held[entry] = matrix
    matrices = {entry[0]: held[entry] for entry in _matrix_types(graph, bits).items()}

    program = _native.Program(machine, graph.context_length)
    for operation in graph.operations:
        match operation:
            case op.Embed(table, out, by_position):
                program.embed(held[table, _table_type(graph, table)], by_position, out)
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
                program.linear(x, [(matrices[each.weight], each.out, each.add) for each in projections])
                for each in projections:
                    if each.bias is not None:
                        program.add_bias(each.out, _values(each.bias))
            case op.Experts(x, scores, chosen, normalize, scales, function, gates, ups, downs, out):
                gate, up, down = ([matrices[weight] for weight in part] for part in (gates, ups, downs))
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
            case op.DeltaRule(queries, keys, values, steps, strengths, rates, key_size, out, tiled):
                program.delta_rule(
                    queries, keys, values, steps, strengths, _values(rates), key_size, tiled, out
                )
            case op.Narrow():
                program.narrow()
            case _:
                assert_never(operation)
    return program
