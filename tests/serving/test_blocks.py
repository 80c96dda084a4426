"""Blocks that repeat are traced once, long graphs are cut, and one shape's compilation holds up no other."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import exjax
from exjax.ir import InputKind, OutputKind, ProgramBuilder, TensorType, ops, symbol
from exjax.lowering import outlining
from exjax.lowering.blocks import find_blocks
from exjax.lowering.evaluator import Evaluator
from exjax.runtime.execution import tracing

X = np.linspace(-1, 1, 4, dtype="f")


@pytest.mark.parametrize(
    ("kinds", "blocks"),
    [
        ("xabcabcabcy", ["abc"] * 3),
        ("abcdeabcdefghfgh", ["abcde", "abcde", "fgh", "fgh"]),
        ("abcabcXYabcabcXYab", ["abcabcXY"] * 2),
        ("abcxabc", []),
    ],
)
def test_blocks_are_the_repetitions_that_cover_most(kinds, blocks):
    assert [kinds[block.start : block.stop] for block in find_blocks(kinds)] == blocks


def layers(factors, swapped=()):
    """Each layer looks up a row, whose index may be out of range."""
    b, tables = ProgramBuilder(), [np.full((3, 4), n, "f") + X for n in range(len(factors))]
    x, expected = b.placeholder("x", X), X
    for n, (factor, table) in enumerate(zip(factors, tables)):
        operands = b.placeholder(f"table{n}", table, InputKind.PARAMETER), b.placeholder(f"i{n}", np.array(1))
        pair = [b.call_operator(ops.aten.embedding.default, operands, name=f"row{n}"), x]
        x = b.call_operator(ops.aten.sub.Tensor, pair[::-1] if n in swapped else pair)
        x = b.call_operator(ops.aten.mul.Scalar, (x, factor))
        expected = (table[1] - expected) * factor * (-1 if n in swapped else 1)
    b.output(x)
    return exjax.compile(b.get_program(), native=False), expected


@pytest.fixture
def traced(monkeypatch):
    nodes, run_node = [], Evaluator.run_node
    monkeypatch.setattr(Evaluator, "run_node", lambda self, node, env: nodes.append(node) or run_node(self, node, env))
    return nodes


@pytest.mark.parametrize(
    ("factors", "swapped", "count"), [([2] * 6, (), 3), ([2] * 6, [3], 6), ([2, 2, 3, 2, 2], (), 6)]
)
def test_only_like_blocks_share_a_trace(traced, factors, swapped, count):
    run, expected = layers(factors, swapped)
    np.testing.assert_allclose(run(X, *[np.array(1)] * len(factors)), expected, rtol=1e-5)
    assert len(traced) == count


@pytest.mark.parametrize("region_nodes", [512, 5])
def test_the_first_check_that_fails_names_its_own_node(monkeypatch, region_nodes):
    monkeypatch.setattr(outlining, "REGION_NODES", region_nodes)
    run, expected = layers([0.5] * 7)
    np.testing.assert_allclose(run(X, *np.ones(7, int)), expected, rtol=1e-5)
    for at in (0, 3, 5):
        with pytest.raises(exjax.ExecutionError, match=rf"node row{at}\).* {10 + at}"):
            run(X, *[1] * at, *range(10 + at, 17))
    calls = run._loaded.tables[0].executables[()].code.compiled.as_text().count('inlineable="false"')
    assert bool(calls) == (region_nodes == 5)


def test_like_blocks_draw_different_numbers():
    b = ProgramBuilder()
    x, outputs = b.placeholder("x", X), []
    for _ in range(3):
        noise = b.call_operator(ops.aten.rand_like.default, (x,))
        outputs.append(b.call_operator(ops.aten.neg.default, (b.call_operator(ops.aten.add.Tensor, (noise, x)),)))
    b.output(outputs)
    assert np.unique(exjax.compile(b.get_program(), native=False)(0 * X)).size == 12


def test_regions_update_state_in_place(monkeypatch):
    monkeypatch.setattr(outlining, "REGION_NODES", 3)
    b = ProgramBuilder()
    x, at, caches = b.placeholder("x", X[None]), b.placeholder("at", np.array([0])), []
    for n in range(4):
        cache = b.placeholder(f"cache{n}", np.zeros((2**14, 4), "f"), InputKind.BUFFER)
        caches.append(b.call_operator(ops.aten.index_copy.default, (cache, 0, at, x)))
        x = b.call_operator(
            ops.aten.add.Tensor, (x, b.call_operator(ops.aten.index_select.default, (caches[-1], 0, at)))
        )
    b.output([x, *caches], [OutputKind.USER_OUTPUT, *[OutputKind.BUFFER_MUTATION] * 4], [f"cache{n}" for n in range(4)])
    run = exjax.compile(b.get_program(), native=False)
    np.testing.assert_array_equal(run(X[None], [5]), 16 * X[None])
    np.testing.assert_array_equal(run.state["cache3"][5], 8 * X)
    assert run._loaded.tables[0].executables[()].memory < 2**16


@pytest.mark.parametrize("has_state", [False, True])
def test_a_call_does_not_wait_while_another_shape_compiles(monkeypatch, has_state):
    b = ProgramBuilder()
    total = b.call_operator(ops.aten.sum.default, (b.placeholder("x", TensorType("float32", (symbol("n"),))),))
    last = b.placeholder("last", np.zeros((), "f"), InputKind.BUFFER)
    new = b.call_operator(ops.aten.add.Tensor, (total, last))
    b.output(
        *([[total, new], [OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION], ["last"]] if has_state else [total])
    )
    run = exjax.compile(b.get_program())
    run([1.0])
    has_begun, may_end, compile_graph, count = threading.Event(), threading.Event(), tracing.compile_graph, []

    def slowly(*args):
        count.append(has_begun.set())
        assert may_end.wait(30)
        return compile_graph(*args)

    monkeypatch.setattr(tracing, "compile_graph", slowly)
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(run, [1.0, 2.0]) for _ in range(2)]
        assert has_begun.wait(30)
        assert run([4.0]) == 4
        may_end.set()
    assert ([call.result() for call in waiting], len(count)) == ([3, 3], 1)
