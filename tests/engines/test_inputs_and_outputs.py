"""A graph like a draft head's: it takes the target's hidden states, and borrows its largest matrices."""

from dataclasses import replace

import numpy as np
import pytest
from support import families

from forerun.decoding.engine import Rows, chain_parents
from forerun.engines.cpu import _native
from forerun.engines.cpu.engine import CpuEngine
from forerun.engines.cpu.lowering import missing_bytes
from forerun.engines.cpu.machine import start_machine
from forerun.models import graph as op
from forerun.models.checkpoint import read_checkpoint
from forerun.models.derived import constant, floats
from forerun.models.families import read_graph

WIDTH, TOKENS = 78, [5, 200, 31, 7, 7, 90]
MIX, SURE = (np.random.default_rng(0).normal(0, 0.1, (rows, WIDTH)).astype(np.float32) for rows in (WIDTH, 1))
STATES = np.random.default_rng(1).normal(0, 1, (len(TOKENS), WIDTH)).astype(np.float32)


def target_graph(name="llama3"):
    return read_graph(read_checkpoint(families.saved(name)))


def head_graph(target):
    operations = [
        op.Input("states", WIDTH),
        op.Embed(target.embedding, "x"),
        op.Linear("states", [op.Projection(constant(MIX), "x", add=True)]),
        op.WriteKV(0, "x", "x", WIDTH),
        op.Attend(0, "x", 0.1, "y"),
        op.Output("y", op.layer_output(0)),
        op.Linear("y", [op.Projection(constant(SURE), "sure"), op.Projection(target.output_layer, "logits")]),
        op.Output("sure", "confidence"),
        op.Output("logits", op.LOGITS),
    ]
    return op.Graph(operations, target.vocab_size, 99, target=target)


def rows(engine, count=6, wanted=2, **fields):
    return Rows(engine.open(), TOKENS[:count], chain_parents(count), wanted, **fields)


def test_a_head_on_the_targets_hidden_states_agrees_with_numpy():
    graph, machine = target_graph(), start_machine(2)
    target, head = CpuEngine(graph, machine), CpuEngine(head_graph(graph), machine)
    states = target.run([rows(target, hidden_layers=[0, 1])])[0].hidden[:, 1]
    asking = {"hidden_layers": [0], "outputs": ["confidence"]}
    _, found = head.run(
        [rows(head, 3, 1, inputs={"states": STATES[:3]}), rows(head, inputs={"states": states}, **asking)]
    )

    x = floats(graph.embedding)[TOKENS] + states @ MIX.T
    scores = np.where(np.tri(6), np.exp(0.1 * x @ x.T), 0)
    y = scores / scores.sum(1, keepdims=True) @ x
    assert found.hidden[:, 0] == pytest.approx(y, abs=0.005)
    assert found.named["confidence"] == pytest.approx(y[-2:] @ SURE.T, abs=0.005)
    assert found.rows == pytest.approx(y[-2:] @ floats(graph.output_layer).T, abs=0.005)


@pytest.mark.parametrize("name", ["llama3", "qwen2"], ids=["untied", "tied"])
@pytest.mark.parametrize(("target_bits", "head_bits"), [(None, None), (None, 4), (4, None), (8, 4)])
def test_a_head_packs_no_second_copy_of_the_targets_matrices(monkeypatch, name, target_bits, head_bits):
    graph, machine = replace(target_graph(name), bits=target_bits), start_machine(1)
    engines, head, packed, pack = [CpuEngine(graph, machine)], head_graph(graph), [], _native.Matrix
    assert missing_bytes(head, machine, head_bits) <= MIX.nbytes + SURE.nbytes
    monkeypatch.setattr(_native, "Matrix", lambda *given: packed.append(len(given[1])) or pack(*given))
    engines.append(CpuEngine(head, machine, head_bits))
    assert sorted(packed) == [len(SURE), len(MIX)]


def test_a_graph_needs_neither_tokens_nor_logits():
    graph = op.Graph([op.Input("x", WIDTH), op.Scale("x", 2), op.Output("x", "twice")], 1, 99)
    engine = CpuEngine(graph, start_machine(1))
    [found] = engine.run([rows(engine, wanted=4, inputs={"x": STATES}, outputs=["twice"])])
    assert np.array_equal(found.named["twice"], 2 * STATES[2:])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": {}}, "lacks one of the graph's inputs"),
        ({"inputs": {"states": STATES[1:]}}, "lacks one of the graph's inputs"),
        ({"inputs": {"states": STATES[:, 1:]}}, "wrong width"),
        ({"inputs": {"states": np.vstack([STATES] * 2)}}, "more rows"),
        ({"inputs": {"states": STATES, "other": STATES}}, "no such input"),
        ({"outputs": ["other"]}, "no such output"),
        ({"wanted": 7}, "more rows"),
        ({"wanted": -1}, "negative"),
    ],
)
def test_rows_that_do_not_fit_the_graph_are_refused_and_leave_nothing_behind(fields, message):
    head = CpuEngine(head_graph(target_graph()), start_machine(1))
    bad = rows(head, **{"inputs": {"states": STATES}} | fields)
    with pytest.raises(ValueError, match=message):
        head.run([bad])
    with pytest.raises(ValueError, match="path"):
        bad.kv_cache.keep([0])
