"""The core runs whatever backend a target holds, and nothing of any other. Nothing here needs torch."""

import pickle
from dataclasses import dataclass, replace

import chex
import numpy as np
import pytest

import exjax
from exjax import backends
from exjax.backends.cpu import CpuBackend
from exjax.backends.gpu import GpuBackend
from exjax.backends.xla import TpuBackend, XlaBackend
from exjax.ir import InputKind, ProgramBuilder
from exjax.kernels import Ability, Registry
from exjax.lowering.backend import Backend, Passes
from exjax.passes.patterns import op
from exjax.passes.rewrite import Rules, extract, rewrite
from exjax_ir.graph import Node
from exjax_kernels.registry import kernel

RANDOM = np.random.default_rng(0)
X, WEIGHT = RANDOM.standard_normal((4, 8), np.float32), RANDOM.standard_normal((8, 8), np.float32)


def network(divisor=2.0):
    """The CPU would make a linear layer of the product, and give each layer its epilogue."""
    b = ProgramBuilder()
    x, weight = b.placeholder("x", X), b.placeholder("weight", WEIGHT, InputKind.PARAMETER)
    hidden = b.call_operator("aten.relu", (b.call_operator("aten.linear", (x, weight)),))
    b.output(b.call_operator("aten.div.Scalar", (b.call_operator("aten.mm", (hidden, weight)), divisor)))
    return b.get_program()


def nodes_of(run):
    (delegate,) = run.program.graph.nodes
    return delegate.args["graph"].nodes


@dataclass(frozen=True)
class AbacusPlan:
    beads: int


rules, kernels = Rules(), Registry()


@rules.on(op("aten.linear.default"))
def _fuse(b, node):
    graph, operands = extract([node], node.outputs)
    fused = Node("abacus", "exjax.linear", {"graph": graph, "operands": operands}, node.types)
    return b.append(replace(fused, held_plan=AbacusPlan(b.target.backend.machine))).outputs


@kernel("exjax.linear", registry=kernels)
def _linear(graph, operands, ctx):
    """It is wrong by a known factor, which shows that it ran."""
    return operands[0] @ operands[1].T * ctx.node.plan.beads * ctx.machine


class Abacus(Backend):
    def passes(self, needs):
        return Passes(fusion=[lambda program, target: rewrite(program, target, rules)])

    def kernels(self, needs):
        return kernels


def on_abacus(monkeypatch, machine, **options):
    monkeypatch.setitem(backends._CHOOSERS, "cpu", lambda native, needs: Abacus(machine))
    return exjax.compile(network(), device="cpu", **options)


def expected(factor=1):
    return np.maximum(X @ WEIGHT.T * factor, 0) @ WEIGHT / 2


def test_a_new_backend_gets_its_own_pass_and_kernel_and_none_of_the_cpus_rules(monkeypatch):
    run = on_abacus(monkeypatch, 3)
    chex.assert_trees_all_close(run(X), expected(9), atol=1e-3)
    ops = [node.op for node in nodes_of(run)]
    assert ops == ["exjax.linear", "aten.relu.default", "aten.mm.default", "aten.div.Scalar"]
    assert not any(value.tensor.packing for value in run.program.graph.inputs)


def test_a_users_kernel_comes_before_the_backends(monkeypatch):
    registry = Registry()
    registry.register("exjax.linear")(lambda graph, operands: graph(*operands))
    chex.assert_trees_all_close(on_abacus(monkeypatch, 3, registry=registry)(X), expected(), atol=1e-4)


def test_the_cache_tells_machines_apart(monkeypatch, tmp_path):
    for machine in 2, 3:
        chex.assert_trees_all_close(on_abacus(monkeypatch, machine, cache=tmp_path)(X), expected(machine**2), atol=1e-3)


@pytest.mark.parametrize(
    ("platform", "native", "needs", "kind"),
    [
        ("cpu", True, Ability.NONE, CpuBackend),
        ("cpu", True, Ability.BATCH, CpuBackend),
        ("cpu", True, Ability.ALL, CpuBackend),
        ("cpu", False, Ability.NONE, XlaBackend),
        ("cpu", True, Ability.SHARD, XlaBackend),
        ("cpu", True, Ability.EXPORT, XlaBackend),
        ("gpu", False, Ability.SHARD, GpuBackend),
        ("tpu", True, Ability.NONE, TpuBackend),
        ("metal", True, Ability.NONE, XlaBackend),
    ],
)
def test_the_choice_of_backend(platform, native, needs, kind):
    assert type(backends.make_target(None, platform, native=native, needs=needs).backend) is kind


@pytest.mark.parametrize(("native", "factor"), [(True, 0), (False, 1)])
def test_a_users_kernel_that_needs_native_code_goes_with_it(native, factor):
    registry = Registry()
    registry.register("aten.relu.default", features=["native"])(lambda self: self * 0)
    run = exjax.compile(network(), device="cpu", registry=registry, native=native)
    chex.assert_trees_all_close(run(X), expected(factor), atol=1e-4)


@pytest.mark.filterwarnings("error")
def test_plans_outlast_the_cache_and_pickle(tmp_path):
    """The sign of a zero in an epilogue is easily lost."""
    fresh = exjax.compile(network(-0.0), device="cpu")
    exjax.compile(network(-0.0), device="cpu", cache=tmp_path)
    cached = exjax.compile(network(-0.0), device="cpu", cache=tmp_path)
    plans = [node.plan for node in nodes_of(fresh)]
    assert len(plans) == 2 and all(plans)
    assert [node.plan for node in nodes_of(cached)] == plans
    (delegate,) = pickle.loads(pickle.dumps(fresh.program.graph)).nodes
    assert [node.plan for node in delegate.args["graph"].nodes] == plans
    np.testing.assert_array_equal(cached(X), -np.inf * np.sign(expected()))
