"""Everything in a program survives saving and loading."""

import collections
import dataclasses
import math
import re

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import exjax
from exjax._support.safetensors import DTYPES
from exjax.ir import InputKind, ProgramBuilder, TensorType, ops
from exjax_ir.graph import Node, Source
from exjax_ir.program import CallSpec, InputSpec, OutputSpec, Program, ShapeConstraints, Tree
from tests.support import Fn, assert_same, delegate_count

Pair = collections.namedtuple("Pair", "low high")


def round_trip(program, folder):
    exjax.save(program, folder / "model.exjax")
    loaded = exjax.load(folder / "model.exjax")
    assert str(loaded) == re.sub(r"@Panels\(.*?\)", "", str(program))  # a packed weight is saved unpacked
    assert [(n.name, n.source, n.edge) for n in loaded.graph.walk()] == [
        (n.name, n.source, n.edge) for n in program.graph.walk()
    ]
    for field in ("graph_signature", "call", "constraints"):
        assert getattr(loaded, field) == getattr(program, field)
    assert loaded.weights.keys() == program.weights.keys()
    types = {name: value.type for name, value in program.inputs(*InputKind).items()}
    for name, weight in program.weights.items():
        ours, theirs, type = loaded.weights[name], np.asarray(weight), types[name]
        theirs = type.packing.unpack(theirs, type.shape) if type.packing else theirs
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes()), name
        assert ours.flags.aligned
    return loaded


def holding(weights):
    b = ProgramBuilder()
    b.output(
        [b.declare(InputSpec(InputKind.PARAMETER, k), TensorType(w.dtype, w.shape), w) for k, w in weights.items()]
    )
    return b.get_program()


def test_the_format_knows_every_field_of_a_program():
    """A new field must be added to the file, and its version raised."""
    fields = {
        Program: "graph graph_signature weights call constraints name methods attachments",
        # `custom` follows from the op, and a plan suits only one machine.
        Node: "name op args types source edge custom held_plan outputs",
        Source: "file line code module origin",  # only `compare` reads the origin, from a live module
        InputSpec: "kind name aliases persistent trainable was_parameter",
        OutputSpec: "kind target",
        TensorType: "dtype shape dim_order packing",  # a packed weight is saved unpacked
        Tree: "kind children keys type_name unset",
        CallSpec: "arguments positional result defaults overloads",
        ShapeConstraints: "ranges guards",
    }
    assert {cls: " ".join(field.name for field in dataclasses.fields(cls)) for cls in fields} == fields


def test_every_dtype_and_layout(tmp_path):
    weights = {}
    for name, dtype in DTYPES.items():
        values = (np.arange(1, 16).reshape(3, 5) % 7 + (0.5j if dtype.kind == "c" else 0)).astype(dtype)
        layouts = [
            values,
            values.T,
            values[::-1, 1::2],
            values[:0],
            values[1, 2, ...],
            np.broadcast_to(values[0], (2, 5)),
        ]
        weights |= {f"{name}.{index}": layout for index, layout in enumerate(layouts)}
    loaded = round_trip(holding(weights), tmp_path)
    outputs = dict(zip(weights, exjax.compile(loaded)()))
    np.testing.assert_array_equal(outputs["complex128.1"], weights["complex128.1"], strict=True)
    assert outputs["bfloat16.0"].dtype == jnp.bfloat16


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.text(st.characters(exclude_categories=()), max_size=6), unique=True, max_size=4))
def test_any_name(tmp_path_factory, names):
    names = dict.fromkeys([*names, "__metadata__", "__metadata___", "\ud800", "?", "", '"\\\n', "../up"])
    round_trip(holding({name: np.full(2, index) for index, name in enumerate(names)}), tmp_path_factory.mktemp("names"))


def test_constants_keep_their_type_and_value(tmp_path):
    constants = [math.inf, -math.inf, math.nan, -0.0, 1.0, 1, True, 2**63 - 1, 5e-324, complex(math.inf, -2.5)]
    b = ProgramBuilder()
    x = b.placeholder("x", np.ones(2, "int32"))
    b.output([*(b.call_operator(ops.edge.aten.mul.Scalar, (x, c)) for c in constants), math.nan, "inf", None])
    loaded = round_trip(b.get_program(), tmp_path)
    assert [repr(node.args["other"]) for node in loaded.graph.nodes] == list(map(repr, constants))
    assert repr(loaded.graph.outputs[-3:]) == "(nan, 'inf', None)"


def test_dynamic_shapes_and_their_checks(tmp_path):
    n = torch.export.Dim("n", min=3, max=20)
    model = Fn(lambda x, y: (x + y[1:], x.shape[0] * 2))
    program = exjax.from_torch(model, (torch.ones(4), torch.ones(5)), dynamic_shapes=(({0: n}, {0: n + 1}),))
    run = exjax.compile(round_trip(program, tmp_path))
    x, y = torch.arange(7.0), torch.arange(8.0)
    assert_same(run(x, y), model(x, y))
    with pytest.raises(exjax.InputError, match="at most 20"):
        run(torch.ones(21), torch.ones(22))


def test_guards(tmp_path):
    auto = {0: torch.export.Dim.AUTO}
    program = exjax.from_torch(Fn(lambda x: x.reshape(-1, 4)), (torch.ones(12),), dynamic_shapes=((auto,),))
    assert program.constraints.guards
    with pytest.raises(exjax.InputError, match="the export requires"):
        exjax.compile(round_trip(program, tmp_path))(torch.ones(13))


def test_state_and_nested_graphs(tmp_path):
    def step(x, total):
        total += torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: -x, (x,))
        return total + 0

    run = exjax.compile(round_trip(exjax.from_torch(Fn(step, total=torch.ones(2)), (torch.ones(2),)), tmp_path))
    assert [run(np.full(2, value, "float32"))[0] for value in (1, -5)] == [3, 8]


def test_call_structure(tmp_path):
    class Model(nn.Module):
        def forward(self, batch, *, scale=2.0, mode="up"):
            return {"pair": Pair(batch["a"] * scale, batch[3][0]), 7: [None, mode]}

    args, kwargs = ({"a": torch.ones(2), 3: [torch.zeros(1)]},), {"scale": 3.0, "mode": "down"}
    result = exjax.compile(round_trip(exjax.from_torch(Model(), args, kwargs), tmp_path))(*args)
    assert_same(result, Model()(*args, **kwargs))
    assert result["pair"].low.tolist() == [3, 3]


def test_tied_weights_are_stored_once(tmp_path):
    model = nn.Sequential(nn.Embedding(256, 64), nn.Linear(64, 256, bias=False))
    model[1].weight = model[0].weight
    ids = torch.tensor([1, 200])
    assert_same(exjax.compile(round_trip(exjax.from_torch(model, (ids,)), tmp_path))(ids), model(ids))
    assert (tmp_path / "model.exjax").stat().st_size < 1.1 * model[0].weight.nbytes


@pytest.mark.parametrize("native", [False, True])
def test_a_lowered_program(tmp_path, native):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(18, 2)).eval()
    x = torch.randn(1, 2, 4, 5)
    run = exjax.compile(exjax.from_torch(model, (x,)), native=native)
    assert any(value.type.is_permuted or value.type.packing for value in run.program.graph.inputs)
    loaded = round_trip(run.program, tmp_path)
    again = exjax.compile(loaded)
    assert delegate_count(again) == 1
    assert_same(again(x), model(x))
    apply, params, state = exjax.to_jax(loaded)
    assert_same(apply(params, state, x)[0], model(x))


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic", "int8-weights", "int4-weights"])
def test_a_quantized_program(tmp_path, scheme):
    torch.manual_seed(0)
    x = torch.randn(4, 64)
    small = exjax.quantize(exjax.from_torch(nn.Linear(64, 32), (x,)), [(x,)], scheme=scheme)
    np.testing.assert_array_equal(exjax.compile(round_trip(small, tmp_path))(x), exjax.compile(small)(x))
