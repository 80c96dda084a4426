"""JAX's profiler shows each op under the path of its module."""

import re

import jax
import numpy as np
import pytest

import exjax
from exjax.diagnostics import profiling
from exjax.ir import InputKind, ProgramBuilder
from exjax.lowering import outlining
from exjax.lowering.evaluator import Evaluator
from exjax_ir.graph import Source
from tests.selection import slow

X = np.ones((2, 4), "f")
LAYERS = [f"model.layers.{n}" for n in range(4)]


def model(layers=LAYERS):
    """It starts with a layer's last op, so the runs that repeat each span two layers."""
    b = ProgramBuilder()
    x = b.call_operator("aten.sin.default", (b.placeholder("x", X),))
    for n, layer in enumerate(layers):
        for name in ("up", "down"):
            b.source = Source(module=f"{layer}.mlp.{name}")
            weight = b.placeholder(f"{name}{n}", np.eye(4, dtype="f"), InputKind.PARAMETER)
            x = b.call_operator("aten.linear.default", (x, weight), name=f"by_{name}{n}")
        b.source = Source(module=layer)
        x = b.call_operator("aten.sin.default", (x,))
    b.output(x)
    return b.get_program()


def compiled(program):
    run = exjax.compile(program, native=False)
    run(X)
    return run, run._loaded.tables[0].executables[()].code.compiled.as_text()


def modules_of_products(text):
    return re.findall(r' dot\(.*op_name="[^"]*exjax[+\d)]*/([^"]*)/node\(', text)


def paths(layers):
    return [f"{layer}.mlp.{name}".replace(".", "/") for layer in layers for name in ("up", "down")]


@pytest.mark.parametrize("region_nodes", [512, slow(3)])
def test_layers_that_are_traced_once_show_their_own_paths(monkeypatch, region_nodes, on_cpu):
    traced, run_node = [], Evaluator.run_node
    monkeypatch.setattr(Evaluator, "run_node", lambda self, node, env: traced.append(node) or run_node(self, node, env))
    monkeypatch.setattr(outlining, "REGION_NODES", region_nodes)
    run, text = compiled(model())
    assert sorted(modules_of_products(text)) == sorted(paths(LAYERS))
    assert sum(node.op == "aten.linear.default" for node in traced) == 2
    (table,) = run._loaded.tables
    owners = profiling._instructions(table, table.executables[()])
    products = re.findall(r"%([\w.]+) = \S+ dot\(.*exjax[+\d]*/([^\"]*)/node\(", text)
    assert sorted(
        path for name, path in products if owners[name].node.source.module == path.replace("/", ".")
    ) == sorted(paths(LAYERS))


def test_a_name_may_be_any_text(on_cpu):
    names = {'a"b\n%c': "a_b__c", "x@y:z#": "x_y_z_", "exjax+9/node(sin)": "exjax_9_node_sin_", "n" * 999: "n" * 64}
    assert sorted(modules_of_products(compiled(model(names))[1])) == sorted(paths(names.values()))


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, slow({"remat": LAYERS})])
def test_a_gradient_shows_them_forward_and_backward(options, on_cpu):
    apply, params, state = exjax.to_jax(model(), **options)
    text = jax.jit(jax.value_and_grad(lambda p: apply(p, state, X)[0].sum())).lower(params).compile().as_text()
    names = re.findall(r' dot\(.*op_name="([^"]*)"', text)
    for path in paths(LAYERS):
        assert {"transpose(" in name for name in names if f"/{path}/" in name} == {False, True}


@pytest.mark.slow
def test_they_reach_a_trace(tmp_path):
    nnx = pytest.importorskip("flax.nnx")
    layer = exjax.to_flax(model(["first", "second"]))
    step, (run, _) = nnx.jit(nnx.grad(lambda layer: layer(X).sum())), compiled(model())
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready([step(layer), run(X)])
    trace = next(tmp_path.rglob("*.xplane.pb")).read_bytes()
    for path in (*paths(LAYERS), "transpose(jvp(exjax))/second/mlp/up"):
        assert path.encode() in trace
