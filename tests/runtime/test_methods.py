"""A program with several methods, which share weights and state."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import exjax
from exjax.ir import InputKind, OutputKind, ProgramBuilder, ops
from exjax_ir.program import with_methods

WEIGHT = np.arange(64 * 64, dtype="float32").reshape(64, 64) % 3
X = np.eye(64, dtype="float32")[:2]


def method(name, body):
    b = ProgramBuilder()
    x, total = b.placeholder("x", X), b.placeholder("total", 0 * X, InputKind.BUFFER)
    body(b, b.call_operator(ops.aten.linear.default, (x, b.placeholder("w", WEIGHT, InputKind.PARAMETER))), total)
    program = b.get_program()
    return replace(program, name=name, weights={**program.weights, "w": WEIGHT})


def model():
    def add(b, y, total):
        b.output(
            [y, b.call_operator(ops.aten.add.Tensor, (total, y))], [OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION]
        )

    def gap(b, y, total):
        b.output(b.call_operator(ops.aten.sub.Tensor, (total, y)))

    return with_methods(replace(method("add", add), attachments={"notes": "é\n"}), [method("gap", gap)])


def check(run, weight=WEIGHT):
    add, gap = run.method("add"), run.method("gap")
    for count in range(3):
        np.testing.assert_array_equal(gap(X), (count - 1) * X @ weight.T)
        np.testing.assert_array_equal(add(X), X @ weight.T)
    gap.reset()
    assert not add.state["total"].any()


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("entry", ["add", "gap"])
def test_methods_share_state_and_hold_a_weight_once(entry, native):
    run = exjax.compile(model().method(entry), native=native)
    check(run)
    weights = [w for name in ("add", "gap") for w in run.program.method(name).weights.values() if w.size >= WEIGHT.size]
    assert len(weights) == 2
    assert weights[0].unsafe_buffer_pointer() == weights[1].unsafe_buffer_pointer()


def test_a_copy_has_one_state_of_its_own_for_all_methods():
    run = exjax.compile(model())
    other = copy.copy(run)
    other(X)
    assert not other.method("gap")(X).any()
    check(run)


def test_new_weights_reach_every_method():
    check(exjax.compile(model().with_weights({"w": -WEIGHT})), -WEIGHT)


def test_to_jax_takes_another_methods_writes_as_state():
    apply, params, state = exjax.to_jax(model().method("gap"), trainable=False)
    np.testing.assert_array_equal(apply(params, state | {"total": X}, X)[0], X - X @ WEIGHT.T)


@pytest.mark.parametrize("lowered", [False, True])
def test_a_file_holds_the_methods_and_their_weight_once(tmp_path, lowered):
    exjax.save(exjax.compile(model()).program if lowered else model(), tmp_path / "m.exjax")
    assert (tmp_path / "m.exjax").stat().st_size < 1.5 * WEIGHT.nbytes
    loaded = exjax.load(tmp_path / "m.exjax", method="gap")
    assert (loaded.name, list(loaded.methods), loaded.attachments) == ("gap", ["add"], {"notes": "é\n"})
    check(exjax.compile(loaded))


def test_version_2_always_loads():
    program = exjax.load(Path(__file__).parents[1] / "saving/version_2.exjax", verify=True)
    assert program.attachments == {"notes": "é\n"}
    check(exjax.compile(program))


def test_a_method_without_a_kernel_stops_only_itself():
    def custom(b, y, total):
        b.output(b.add_node("my.op.default", {"x": y}, [y.type]).output)

    program = model()
    run = exjax.compile(with_methods(program, [*program.methods.values(), method("custom", custom)]))
    check(run)
    with pytest.raises(exjax.UnsupportedError, match=r"(?s)'custom'.*my\.op"):
        run.method("custom")
    with pytest.raises(exjax.InputError, match="no method 'sum'; the program has add, gap"):
        run.method("sum")


def test_methods_must_agree_on_a_shared_weight():
    b = ProgramBuilder()
    b.output(b.placeholder("w", X, InputKind.PARAMETER))
    with pytest.raises(exjax.ExjaxError, match=r"'w' is float32\[2, 64\] in 'forward'"):
        exjax.ir.verify(with_methods(model(), [b.get_program()]))
