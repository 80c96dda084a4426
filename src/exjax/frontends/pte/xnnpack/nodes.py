"""Each kind of XNNPACK node, as ATen ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from exjax.frontends.pte.memory import Memory
from exjax.frontends.pte.tables import Table
from exjax.frontends.pte.xnnpack.blob import Blob
from exjax.frontends.pte.xnnpack.tensors import TO_NCHW, Axes, Tensors
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Value, map_args, values_in

_NO_TENSOR = 0xFFFFFFFF
_TRANSPOSED_WEIGHTS, _ALIGN_CORNERS = 1, 8


class _Result(NamedTuple):
    """A node's output before it is clamped and quantized."""

    id: int
    value: Value
    axes: Axes


def import_xnnpack(memory: Memory, data: np.ndarray, slots: Sequence[int]) -> None:
    blob = Blob(memory.container, data)
    tensors = Tensors(memory, blob.tensors, slots)
    for node in blob.nodes:
        kind, table = node.union()
        if kind not in _KINDS:
            raise UnsupportedError(f"an XNNPACK delegate has a node of kind {kind}, which executorch 1.4 never writes")
        if result := _KINDS[kind](tensors, table):
            limits = node.optional(3)
            value = _clamped(tensors, result.value, limits.number(0, "f"), limits.number(1, "f")) if limits else None
            tensors.store(result.id, value or result.value, result.axes)
    tensors.finish()


def _clamped(t: Tensors, value: Value, low: float, high: float) -> Value:
    if (low, high) == (0, math.inf):
        return t.builder.add("aten.relu.default", value.type, self=value)
    if math.isfinite(low) and math.isfinite(high) and low <= high:
        return t.builder.add("aten.hardtanh.default", value.type, self=value, min_val=low, max_val=high)
    return t.builder.add("aten.clamp.default", value.type, self=value, min=low, max=high)


def _emit(t: Tensors, op: str, out: int, axes: Axes, /, **args: Any) -> _Result:
    """Operands are cast to the result's dtype, since half-precision nodes can have float32 weights."""
    type = t.type(out, axes, *values_in(tuple(args.values())))
    args = map_args(lambda value: t.builder.cast(value, type.dtype), args)
    return _Result(out, t.builder.add(f"aten.{op}", type, **args), axes)


def _same(t: Tensors, table: Table) -> _Result:
    """Storing a result converts it, and every node is clamped."""
    source, out = table.numbers(0, 2)
    return _Result(out, t.load(source, axes := t.axes(source)), axes)


def _unary(op: str, t: Tensors, table: Table, parameter: str = "", **args: Any) -> _Result:
    source, out = table.numbers(bool(parameter), 2)
    if parameter:
        args[parameter] = table.number(0, "f")
    value = t.load(source, axes := t.axes(source))
    return _Result(out, t.builder.add(f"aten.{op}", value.type, self=value, **args), axes)


def _softmax(t: Tensors, table: Table) -> _Result:
    return _unary("_softmax.default", t, table, dim=1 if t.axes(table.number(0)) else -1, half_to_float=False)


def _binary(op: str, t: Tensors, table: Table, second: str = "other") -> _Result:
    *ids, out = table.numbers(0, 3)
    axes = t.axes(*ids) if len(t.all[out].dims) == 4 else ()
    # A Python number in the model has become a constant of one item.
    lone = [t.all[id].data if t.all[id].dims == (1,) and second == "other" else None for id in ids]
    a, b = (
        t.load(id, axes) if data is None or lone[1 - position] is not None else t.constant(id, data.reshape(()))
        for position, (id, data) in enumerate(zip(ids, lone))
    )
    return _emit(t, op, out, axes, self=a, **{second: b})


def _matmul(t: Tensors, table: Table) -> _Result:
    a, b, out = table.numbers(0, 3)
    return _emit(t, "bmm.default", out, (), self=t.load(a), mat2=t.load(b))


def _linear(t: Tensors, table: Table) -> _Result:
    source, weight, bias_id, out, flags = table.numbers(0, 5)
    input, is_transposed = t.load(source), flags & _TRANSPOSED_WEIGHTS
    if is_transposed and t.all[weight].quantization is None:
        if bias_id == _NO_TENSOR:
            return _emit(t, "mm.default", out, (), self=input, mat2=t.load(weight))
        return _emit(t, "addmm.default", out, (), mat1=input, mat2=t.load(weight), self=t.load(bias_id))
    matrix = t.load(weight, (1, 0) if is_transposed else ())
    bias = None if bias_id == _NO_TENSOR else t.load(bias_id)
    return _emit(t, "linear.default", out, (), input=input, weight=matrix, bias=bias)


def _window(table: Table) -> dict[str, Any]:
    """What convolutions and pools start with."""
    top, _, _, left, *sizes = table.numbers(0, 10)
    return {"padding": (top, left), "kernel_size": (*sizes[:2],), "stride": (*sizes[2:4],), "dilation": (*sizes[4:],)}


def _is_lopsided(table: Table) -> bool:
    top, right, bottom, left = table.numbers(0, 4)
    return (top, left) != (bottom, right)


def _convolution(t: Tensors, table: Table, filter_axes: Axes = ()) -> _Result:
    """`filter_axes` take the filter to PyTorch's order; a transposed convolution has none that would."""
    groups, extra_height, extra_width, source, filter_id, bias, out = table.numbers(12, 7)
    if _is_lopsided(table):
        raise UnsupportedError("an XNNPACK convolution has lopsided padding, which executorch 1.4 never writes")
    args = {**_window(table), "groups": groups, "output_padding": (extra_height, extra_width)}
    del args["kernel_size"]
    args["input"] = t.load(source, TO_NCHW)
    if filter_axes:
        args["weight"] = t.load(filter_id, filter_axes)
    else:
        outputs, height, width, inputs = t.all[filter_id].dims
        grouped = np.reshape(t.all[filter_id].data, (groups, outputs // groups, height, width, inputs))  # type: ignore[arg-type]
        filter = grouped.transpose(0, 4, 1, 2, 3).reshape(groups * inputs, outputs // groups, height, width)
        args["weight"] = t.constant(filter_id, filter, axis=1)
    args["bias"] = None if bias == _NO_TENSOR else t.load(bias)
    return _emit(t, "convolution.default", out, TO_NCHW, transposed=not filter_axes, **args)


def _max_pool(t: Tensors, table: Table) -> _Result:
    """The exporter turns `ceil_mode` into more padding at the end."""
    source, out = table.numbers(10, 2)
    args = {**_window(table), "ceil_mode": _is_lopsided(table)}
    return _emit(t, "max_pool2d.default", out, TO_NCHW, self=t.load(source, TO_NCHW), **args)


def _average_pool(t: Tensors, table: Table) -> _Result:
    source, out = table.numbers(10, 2)
    args = {**_window(table), "count_include_pad": False}
    del args["dilation"]
    return _emit(t, "avg_pool2d.default", out, TO_NCHW, self=t.load(source, TO_NCHW), **args)


def _mean(t: Tensors, table: Table) -> _Result:
    source, out = table.numbers(0, 2)
    return _emit(t, "mean.dim", out, TO_NCHW, self=t.load(source, TO_NCHW), dim=(2, 3), keepdim=True)


def _arg_max(t: Tensors, table: Table) -> None:
    """The exporter writes this for `max` over the whole height or width."""
    height, width, source, values, indices = table.numbers(4, 5)
    image = t.load(source, TO_NCHW)
    type = t.type(values, TO_NCHW, image)
    args = {"self": image, "dim": 2 if (height, width) == (t.all[source].dims[1], 1) else 3, "keepdim": True}
    node = t.builder.add_node("aten.max.dim", args, [type, type.with_dtype(np.int64)])
    for id, value in zip((values, indices), node.outputs):
        t.store(id, value, TO_NCHW)


def _resize(t: Tensors, table: Table) -> _Result:
    height, width, source, out, flags = table.numbers(0, 5)
    args = {"output_size": (height, width), "align_corners": bool(flags & _ALIGN_CORNERS), "scale_factors": None}
    return _emit(t, "upsample_bilinear2d.vec", out, TO_NCHW, input=t.load(source, TO_NCHW), **args)


def _transpose(t: Tensors, table: Table) -> None:
    t.transpose(table.number(2), table.number(3), table.items(1))


def _reshape(t: Tensors, table: Table) -> _Result:
    size = tuple(size or -1 for size in table.items(1))
    return _emit(t, "view.default", table.number(3), (), self=t.load(table.number(2)), size=size)


def _pad(t: Tensors, table: Table) -> _Result:
    source, out = table.numbers(3, 2)
    pairs, axes = list(zip(table.items(0), table.items(1), strict=True)), t.axes(source)
    pad = tuple(size for axis in reversed(axes or range(len(pairs))) for size in pairs[axis])
    while len(pad) > 2 and pad[-2:] == (0, 0):
        pad = pad[:-2]
    return _emit(
        t, "constant_pad_nd.default", out, axes, self=t.load(source, axes), pad=pad, value=table.number(2, "f")
    )


def _slice(t: Tensors, table: Table) -> _Result:
    """The exporter delegates only slices of static tensors."""
    starts, sizes, source, out = table.items(1), table.items(2), *table.numbers(3, 2)
    axes = t.axes(source)
    value = t.builder.view(t.load(source, axes), t.type(source, axes).shape)  # type: ignore[arg-type]
    for dim, axis in enumerate(axes or range(len(sizes))):
        shape = list(value.tensor.shape)
        if starts[axis] or sizes[axis] != shape[dim]:
            shape[dim] = sizes[axis]
            args = {"dim": dim, "start": starts[axis], "end": starts[axis] + sizes[axis]}
            value = t.builder.add("aten.slice.Tensor", value.tensor.with_shape(shape), self=value, **args)
    return _Result(out, value, axes)


def _concatenate(count: int, t: Tensors, table: Table) -> _Result:
    axis, out, ids = table.number(0), table.number(5), [*table.numbers(1, 4), table.number(7)][:count]
    axes = t.axes(*ids)
    parts = tuple(t.load(id, axes) for id in ids)
    return _emit(t, "cat.default", out, axes, tensors=parts, dim=axes.index(axis) if axes else axis)


_UNARY = {4: "sigmoid", 17: "floor", 22: "sqrt", 23: "ceil", 24: "hardswish", 27: "neg", 28: "square", 30: "abs"}
_UNARY |= {40: "rsqrt", 41: "log", 42: "gelu", 43: "tanh", 44: "exp", 45: "sin", 47: "cos"}
_BINARY = {1: "add.Tensor", 8: "div.Tensor", 15: "mul.Tensor", 16: "sub.Tensor"}
_BINARY |= {12: "minimum.default", 26: "maximum.default"}

# By the number of the kind in the blob's union of nodes.
_KINDS: dict[int, Callable[[Tensors, Table], _Result | None]] = {
    **{kind: partial(_unary, f"{name}.default") for kind, name in _UNARY.items()},
    **{kind: partial(_binary, op) for kind, op in _BINARY.items()},
    **{kind: partial(_concatenate, count) for count, kind in enumerate((32, 33, 34, 38), 2)},
    **dict.fromkeys((6, 18, 46), _same),  # clamp, convert and copy
    2: _linear,
    3: _softmax,
    5: _transpose,
    7: partial(_convolution, filter_axes=TO_NCHW),
    9: _resize,
    10: _pad,
    11: _average_pool,
    13: partial(_convolution, filter_axes=(3, 0, 1, 2)),  # depthwise
    14: _max_pool,
    19: _mean,
    20: _reshape,
    21: _arg_max,
    25: partial(_unary, "leaky_relu.default", parameter="negative_slope"),
    29: partial(_unary, "elu.default", parameter="alpha"),
    31: partial(_binary, "_prelu_kernel.default", second="weight"),
    35: _slice,
    37: _matmul,
    39: _convolution,  # transposed
}
