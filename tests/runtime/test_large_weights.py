"""Weights that are deferred, spilled to a file, or stored in a half type."""

import pickle
import tempfile
from dataclasses import replace

import chex
import jax.numpy as jnp
import numpy as np
import pytest

import exjax
from exjax._support import spill
from exjax._support.deferred import Deferred, as_type, blocks
from exjax._support.mapped import file_of
from exjax.ir import InputKind, ProgramBuilder, ops
from exjax_ir.program import with_methods

VALUES = np.arange(60, dtype=np.float32).reshape(10, 6)
IDS = np.array([3, 0, 7])


def test_a_deferred_weight_computes_only_the_rows_that_are_read():
    asked = []
    weight = Deferred((10, 6), "float32", lambda start, stop: asked.append((start, stop)) or VALUES[start:stop])
    for index in (np.s_[2:4], np.s_[-1], np.s_[1:3, ::2]):
        np.testing.assert_array_equal(weight[index], VALUES[index])
    assert [start for start, _ in blocks(weight, 4 * 6 * 4)] == [0, 4, 8]
    assert asked == [(2, 4), (9, 10), (1, 3), (0, 4), (4, 8), (8, 10)]
    for whole in (weight[::-1][::-1], weight * 1, weight.T.T, pickle.loads(pickle.dumps(weight))):
        np.testing.assert_array_equal(whole, VALUES)


def test_a_spill_maps_what_memory_has_no_room_for(monkeypatch):
    monkeypatch.setattr(spill, "_IN_MEMORY_BYTES", VALUES.nbytes)
    monkeypatch.setattr(spill, "_FILE_BYTES", 2 * VALUES.nbytes)
    arrays = [VALUES, VALUES.T, as_type(VALUES, jnp.bfloat16), np.tile(VALUES, 3), np.array(2)]
    kept = list(map(spill.Spill().keep, arrays))
    chex.assert_trees_all_equal(kept, list(map(np.asarray, arrays)))
    assert file_of(kept[0]) is None and file_of(kept[1]) is file_of(kept[2]) is not file_of(kept[3])


def test_a_spill_that_cannot_write_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(spill, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(exjax.ExecutionError, match="TMPDIR"):
        spill.Spill().keep(VALUES)


def stored_in(dtype):
    """A float32 program with a tied table, whose weights are deferred; and its answer."""
    random = np.random.default_rng(0)
    shapes = {"table": (600, 544), "inner": (544, 544), "gain": (544,)}
    half = {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    wide = {name: weight.astype(np.float32) for name, weight in half.items()}
    b = ProgramBuilder()
    ids = b.placeholder("ids", IDS)
    table, inner, gain = (b.placeholder(name, weight, InputKind.PARAMETER) for name, weight in wide.items())
    x = b.call_operator(ops.aten.mul.Tensor, (b.call_operator(ops.aten.embedding.default, (table, ids)), gain))
    x = b.call_operator(ops.aten.mm.default, (x, b.call_operator(ops.aten.t.default, (inner,))))
    b.output(b.call_operator(ops.aten.linear.default, (x, table)))
    expected = (wide["table"][IDS] * wide["gain"]) @ wide["inner"].T @ wide["table"].T
    return replace(b.get_program(), weights={name: as_type(wide[name], dtype) for name in wide}), expected


def assert_close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=0, atol=3e-6 * np.abs(expected).max())


@pytest.mark.parametrize(("dtype", "native"), [("bfloat16", True), ("float16", True), ("bfloat16", False)])
def test_half_weights_stay_half_and_give_float32_answers(dtype, native, tmp_path):
    program, expected = stored_in(jnp.dtype(dtype))
    exjax.save(program, tmp_path / "model.exjax")
    loaded = exjax.load(tmp_path / "model.exjax", verify=True)
    assert {weight.dtype.name for weight in loaded.weights.values()} == {dtype}
    run = exjax.compile(program if native else loaded, native=native, cache=tmp_path / "cache")
    assert_close(run(IDS), expected)
    assert {weight.dtype.name for weight in run.program.weights.values() if weight.ndim > 1} == {dtype}


def test_methods_share_a_weight_that_is_widened():
    program, _ = stored_in(jnp.bfloat16)
    placed = exjax.compile(with_methods(program, [replace(program, name="other")]), native=False).program
    assert placed.weights["gain"] is placed.method("other").weights["gain"]


def test_half_weights_train_in_float32():
    program, expected = stored_in(jnp.bfloat16)
    apply, params, state = exjax.to_jax(program)
    assert_close(apply(params, state, IDS)[0], expected)
    stepped = {name: weight + 1e-4 for name, weight in params.items()}
    chex.assert_type(list(stepped.values()), np.float32)
    chex.assert_trees_all_equal(dict(program.with_weights(stepped).weights), stepped)
    assert program.with_weights(program.weights).weights["table"].dtype == jnp.bfloat16
