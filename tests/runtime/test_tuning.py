"""The tuner's decisions. Its clock is replaced by costs that the kernels state, so nothing here is timed."""

import jax
import numpy as np
import pytest

import exjax
from exjax._support.store import Store, cache_directory
from exjax.ir import ProgramBuilder, TensorType, symbol
from exjax.kernels import Registry
from exjax.runtime.tuning import tuner as tuning

X = np.array([1.0, 2.0], np.float32)
COSTS = {"wrong": 1.0, "quick": 2.0, "plain": 3.0}
WRONG = {"kernel": "wrong"}


@pytest.fixture
def tuned(monkeypatch):
    """Compiles with tuning and runs. Gives the kernel that was traced last, and the number of timings."""
    registry, traced, timings = Registry(), [], []

    for name in COSTS:

        @registry.register("aten.neg.default", variant="" if name == "plain" else name)
        def negate(self, name=name):
            traced.append(name)
            with jax.named_scope(f"kernel_{name}"):
                return -self + (name in WRONG.values())

    def cost(executable, args):
        timings.append(1)
        return [next(cost for name, cost in COSTS.items() if f"kernel_{name}" in executable.code.compiled.as_text())]

    def run(size=2, tune=True):
        b = ProgramBuilder()
        b.output([b.call_operator("aten.neg", (b.placeholder("x", TensorType("float32", (size,))),))])
        timings.clear()
        assert exjax.compile(b.get_program(), registry=registry, tune=tune)(X).tolist() == [-1, -2]
        return traced[-1], len(timings)

    monkeypatch.setattr(tuning, "_time", cost)
    return run


@pytest.mark.parametrize("size", [2, symbol("n")])
def test_the_fastest_kernel_that_is_right_wins_and_is_remembered(tuned, size):
    kernel, timings = tuned(size)
    assert (kernel, timings > 0) == ("quick", True)
    assert tuned(size) == ("quick", 0)


def test_a_choice_is_dropped_once_its_kernel_has_become_wrong(tuned, monkeypatch):
    assert tuned()[0] == "quick"
    monkeypatch.setitem(WRONG, "another", "quick")
    assert tuned()[0] == "plain"


@pytest.mark.parametrize("damage", [b"", b"\xff{", b"[]", b'{"flags": "other", "variants": {}}', b'{"kernels": 3}'])
def test_a_damaged_cache_is_ignored(tuned, damage):
    tuned()
    (path,) = Store(cache_directory()).files()
    path.write_bytes(damage)
    kernel, timings = tuned()
    assert (kernel, timings > 0) == ("quick", True)


def test_a_spent_budget_keeps_the_defaults(tuned):
    assert tuned(tune=1e-9) == tuned(tune=False) == ("plain", 0)
    with pytest.raises(exjax.InputError, match="budget in seconds"):
        tuned(tune="yes")


def test_the_cache_keeps_the_choices_and_tells_tuned_code_from_untuned(tmp_path, monkeypatch):
    registry, b = Registry(), ProgramBuilder()
    registry.register("aten.neg.default")(lambda self: -self)
    registry.register("aten.neg.default", variant="close")(lambda self: self * -1.000001)
    b.output([b.call_operator("aten.neg", (b.placeholder("x", X),))])

    def is_exact(tune):
        return exjax.compile(b.get_program(), registry=registry, tune=tune, cache=tmp_path)(X).tolist() == [-1, -2]

    def cost(executable, call):
        return [2.0 if np.array_equal(executable.run(*call)[0][0], -call[0][0]) else 1.0]

    monkeypatch.setattr(tuning, "_time", cost)
    assert is_exact(tune=False) and is_exact(tune=1e-9) and not is_exact(tune=True)
    monkeypatch.setattr(tuning, "_recall", None)
    assert is_exact(tune=False) and not is_exact(tune=True)


def test_a_delegate_after_a_host_op_is_tuned_on_what_that_gives(monkeypatch):
    registry, b, sizes = Registry(), ProgramBuilder(), set()
    registry.register("aten.neg.default", variant="other")(lambda self: 0 - self)
    registry.register("aten.abs.default", host=True)(lambda self: np.abs(self))
    x = b.placeholder("x", TensorType("float32", (symbol("n"),)))
    b.output([b.call_operator("aten.neg", (b.call_operator("aten.abs", (x,)),))])
    monkeypatch.setattr(tuning, "_time", lambda executable, call: sizes.add(call[0][0].shape) or [1.0])
    run = exjax.compile(b.get_program(), registry=registry, tune=True)
    run.warm_up(X)
    assert not sizes
    assert (run([-3.0, 1, 2]).tolist(), run(X).tolist(), sizes) == ([-3, -1, -2], [-1, -2], {(3,)})
