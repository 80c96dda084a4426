"""Interrupts, memory, copies and processes: nothing is lost, and nothing hangs."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest

import exjax
from exjax._support.memory import collector_paused
from exjax.ir import InputKind, OutputKind, ProgramBuilder, TensorType, ops, symbol

X = np.ones(3, "float32")


def counter():
    b = ProgramBuilder()
    x, buffers = b.placeholder("x", X), [b.placeholder(name, 0 * X, InputKind.BUFFER) for name in "nm"]
    totals = [b.call_operator(ops.aten.add.Tensor, (x, buffer)) for buffer in buffers]
    kinds = [OutputKind.USER_OUTPUT, *[OutputKind.BUFFER_MUTATION] * 2]
    b.output([b.call_operator(ops.aten.mul.Scalar, (totals[0], 2)), *totals], kinds, ["n", "m"])
    return b.get_program()


def layer(on_host=False):
    b = ProgramBuilder()
    x = b.placeholder("x", TensorType("float32", (symbol("n"), 64)))
    y = b.call_operator(ops.aten.linear.default, (x, b.placeholder("w", np.eye(64, dtype="f"), InputKind.PARAMETER)))
    y = b.call_operator(ops.aten.mul.Tensor, (y, b.placeholder("s", np.full(64, 2, "f"), InputKind.PARAMETER)))
    b.output(b.add_node("my.same.default", {"x": y}, [y.type]).output if on_host else y)
    return b.get_program()


def python(code, folder):
    exjax.save(counter(), folder / "m.exjax")
    head = "import exjax, os, signal, numpy as np\nprogram, x = exjax.load('m.exjax'), np.ones(3, 'f')\n"
    return subprocess.run([sys.executable, "-c", head + code], cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.fixture
def interruptible():
    """A shell starts a background job with SIGINT ignored, and Python then sets no handler of its own."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@collector_paused()  # Python drops what is raised in the collector's callbacks
def test_the_state_is_whole_after_a_signal_at_any_line(interruptible):
    run = exjax.compile(counter())
    run(X)
    counts, lines_left = [1], 0

    def interrupt(frame, event, arg):
        nonlocal lines_left
        lines_left -= 1
        if lines_left == 0:
            signal.raise_signal(signal.SIGINT)
        return interrupt if frame.f_globals["__name__"].startswith(("exjax", "jax")) else None

    while lines_left <= 0:
        lines_left = len(counts)
        # An interrupt inside JAX's own scope can leave its setting changed.
        with jax.enable_x64(jax.config.jax_enable_x64):
            try:
                sys.settrace(interrupt)
                run(X)
                sys.settrace(None)
                assert lines_left > 0, "the signal was lost"
            except KeyboardInterrupt:
                sys.settrace(None)
        state = run._state.arrays
        assert state["n"].tolist() == state["m"].tolist()
        counts.append(state["n"].tolist()[0])
        signal.signal(signal.SIGINT, signal.default_int_handler)
    assert set(np.diff(counts)) == {0, 1}


@pytest.mark.parametrize("on_host", [False, True])
def test_a_dropped_program_frees_its_weights_at_once(on_host):
    registry = exjax.kernels.Registry()
    registry.register("my.same.default", host=True)(lambda x: x)
    gc.disable()
    try:
        program = layer(on_host)
        run = exjax.compile(program, registry=registry)
        run(np.ones((2, 64), "f"))
        weights = [weakref.ref(weight) for p in (program, run.program) for weight in p.weights.values()]
        del run, program
        assert [weight() is None for weight in weights] == [True] * 4
    finally:
        gc.enable()


def test_a_forked_child_is_told_to_spawn(tmp_path):
    code = """
def in_a_child(call):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            print(call(x).tolist(), flush=True)
        except exjax.ExecutionError as error:
            print('spawn' in str(error), flush=True)
        os._exit(0)
    os.waitpid(child, 0)

in_a_child(lambda x: exjax.compile(program)(x))
run = exjax.compile(program)
run(x)
for call in run, lambda x: run.state, lambda x: exjax.compile(program), lambda x: exjax.to_jax(program):
    in_a_child(call)
print(run(x).tolist())
"""
    assert python(code, tmp_path).stdout.splitlines() == ["[2.0, 2.0, 2.0]", *["True"] * 4, "[4.0, 4.0, 4.0]"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))], ids=["copy", "pickle"])
def test_a_program_can_be_cloned(clone, tmp_path):
    exjax.save(layer(), tmp_path / "m.exjax")
    for program in layer(), exjax.load(tmp_path / "m.exjax"), exjax.compile(layer()).program:
        assert str(clone(program)) == str(program)
        np.testing.assert_array_equal(exjax.compile(clone(program))(np.ones((5, 64), "f")), np.full((5, 64), 2))
    b = ProgramBuilder()
    value = b.placeholder("x", X)
    for _ in range(2 * sys.getrecursionlimit()):
        value = b.add_node("aten.neg.default", {"self": value}, [value.type]).output
    b.output(value)
    assert str(clone(b.get_program())) == str(b.get_program())


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_a_copy_goes_on_from_the_same_state_alone(clone):
    run = exjax.compile(counter())
    run(X)
    other = clone(run)
    assert [call(X)[0] for call in (other, other, run)] == [4, 6, 4]
    with pytest.raises(exjax.InputError, match="send the Program"):
        pickle.dumps(run)


def test_a_deleted_input_is_named():
    x = jax.numpy.ones(3)
    x.delete()
    with pytest.raises(exjax.InputError, match=r"`x` .* deleted"):
        exjax.compile(counter())(x)


def test_a_save_removes_what_a_killed_one_left_and_no_more(tmp_path):
    python("os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)\nexjax.save(program, 'm.exjax')", tmp_path)
    assert len(os.listdir(tmp_path)) == 2
    with exjax._support.atomic.replacing(tmp_path / "other") as file:
        file.write(b"still being written")
        file.flush()
        exjax.save(counter(), tmp_path / "m.exjax")
    assert sorted(os.listdir(tmp_path)) == ["m.exjax", "other"]


def test_the_weights_of_a_file_that_was_cut_short_are_refused(tmp_path):
    exjax.save(layer(), tmp_path / "m.exjax")
    program = exjax.load(tmp_path / "m.exjax")
    derived = program.with_weights({"s": np.ones(64, "f")})
    os.truncate(tmp_path / "m.exjax", 0)
    for read in lambda: program.weights, lambda: derived.weights, lambda: pickle.dumps(program):
        with pytest.raises(exjax.FormatError, match="overwritten since it was loaded"):
            read()
