"""Convolution, in PyTorch's order and channels-last."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from exjax_ir.graph import Node
from exjax_ir.op_def import op_def
from exjax_ir.traits import Trait
from exjax_kernels.context import Context
from exjax_kernels.dtypes import FLOATS, cast, widen
from exjax_kernels.registry import kernel, keys
from exjax_kernels.xla.channels_last import along
from exjax_kernels.xla.linalg.half import product
from exjax_kernels.xla.linalg.matmul import accumulate
from exjax_kernels.xla.windows import per_axis

Ints = Sequence[int]

CONVOLUTION = "aten.convolution.default"
SPELLINGS = (
    *(f"aten.conv{n}d.{overload}" for n in (1, 2, 3) for overload in ("default", "padding")),
    *("aten.conv_transpose1d.default", "aten.conv_transpose2d.input", "aten.conv_transpose3d.input"),
    "aten._convolution.default",
)
# Inputs N…C, filters …IO, and perhaps a bias.
CHANNELS_LAST = [
    [(0, *spatial, 1), (*spatial, 1, 0), *bias] for spatial in ((2,), (2, 3), (2, 3, 4)) for bias in ([], [(0,)])
]
# Past this many taps, the unrolled sum takes longer to compile than it saves.
_MAX_SHIFTS = 81


def convolution_arguments(op: str, filter_shape: Sequence[Any], args: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments of another spelling as those of `aten.convolution`; `None` if its padding is lopsided."""
    count = len(filter_shape) - 2
    padding = args["padding"]
    if isinstance(padding, str):
        totals = _same_padding(filter_shape[2:], args["dilation"]) if padding == "same" else [0] * count
        if any(total % 2 for total in totals):
            return None
        padding = [total // 2 for total in totals]
    sizes = {**args, "padding": padding, "output_padding": args.get("output_padding", (0,))}
    return {
        **{name: args[name] for name in ("input", "weight", "bias", "groups")},
        **{name: per_axis(sizes[name], count) for name in ("stride", "padding", "dilation", "output_padding")},
        "transposed": args.get("transposed", op_def(op).has(Trait.TRANSPOSED)),
    }


def _same_padding(sizes: Ints, dilation: Ints) -> list[int]:
    return [step * (size - 1) for size, step in zip(sizes, per_axis(dilation, len(sizes)))]


def _spelled(op: str, ctx: Context, **args: Any) -> Array:
    input, weight = args["input"], args["weight"]
    if input.ndim < weight.ndim:
        return _spelled(op, ctx, **{**args, "input": input[None]})[0]
    if (canonical := convolution_arguments(op, weight.shape, args)) is None:
        pads = [(total // 2, total - total // 2) for total in _same_padding(weight.shape[2:], args["dilation"])]
        return _spelled(op, ctx, **{**args, "input": jnp.pad(input, [(0, 0), (0, 0), *pads]), "padding": (0,)})
    return convolution(**canonical, ctx=ctx)


for _op in SPELLINGS:
    kernel(_op)(functools.partial(_spelled, _op))


@kernel(CONVOLUTION)
def convolution(input: Array, weight: Array, ctx: Context, **rest: Any) -> Array:
    """In PyTorch's order, by way of the channels-last kernel."""
    filter = jnp.moveaxis(weight, (0, 1), (-1, -2))
    return jnp.moveaxis(general(jnp.moveaxis(input, 1, -1), filter, ctx=ctx, **rest), -1, 1)


@kernel(CONVOLUTION, keys=keys(FLOATS, *CHANNELS_LAST))
def general(
    input: Array,
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    ctx: Context,
) -> Array:
    count = input.ndim - 2
    stride, padding, dilation, extra = (per_axis(sizes, count) for sizes in (stride, padding, dilation, output_padding))
    pads, spread = [(pad, pad) for pad in padding], None
    if transposed:
        # The plain convolution of the spread-out input with the mirrored filter, its channels swapped in each group.
        *taps, outputs, inputs = weight.shape
        grouped = jnp.flip(weight, range(count)).reshape(*taps, outputs, groups, inputs // groups)
        weight = grouped.swapaxes(-1, -3).reshape(*taps, inputs // groups, groups * outputs)
        pads = [
            (reach - pad, reach - pad + more) for reach, pad, more in zip(_same_padding(taps, dilation), padding, extra)
        ]
        stride, spread = (1,) * count, stride
    spatial = "XYZ"[:count]
    layout = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")

    def convolve(a: Array, b: Array, **types: Any) -> Array:
        return lax.conv_general_dilated(a, b, stride, pads, spread, dilation, layout, groups, **types)

    # cuDNN has no float32 result for half operands, so XLA would widen them. PyTorch too rounds before the bias there.
    return _biased(product(convolve, input, weight, ctx, None if ctx.platform == "cpu" else input.dtype), bias, input)


def _biased(total: Array, bias: Array | None, input: Array) -> Array:
    return cast(total if bias is None else widen(total) + widen(bias), input.dtype)


def _when(test: Callable[[Any, int], bool]) -> Callable[[Node], bool]:
    """A condition on a forward convolution's filter shape, in PyTorch's order, and its number of groups."""

    def condition(node: Node) -> bool:
        filter = node.args["weight"].tensor
        return not node.args.get("transposed") and filter.is_static and test(filter.shape, node.args["groups"])

    return condition


is_one_by_one = _when(lambda shape, groups: groups == 1 and math.prod(shape[2:]) == 1)
is_depthwise = _when(lambda shape, groups: groups > 1 and shape[1] == 1 and math.prod(shape[2:]) <= _MAX_SHIFTS)


def shifted_windows(
    input: Array, taps: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> list[tuple[tuple[int, ...], Array]]:
    """For each tap of a filter, the elements of a channels-last input that it multiplies."""
    stride, padding, dilation = (per_axis(sizes, len(taps)) for sizes in (stride, padding, dilation))
    padded = lax.pad(input, cast(0, input.dtype), [(0, 0, 0), *((pad, pad, 0) for pad in padding), (0, 0, 0)])
    spans = [size - reach for size, reach in zip(padded.shape[1:-1], _same_padding(taps, dilation))]
    windows = []
    for tap in itertools.product(*map(range, taps)):
        starts = [index * step for index, step in zip(tap, dilation)]
        limits = (input.shape[0], *map(operator.add, starts, spans), input.shape[-1])
        windows.append((tap, lax.slice(padded, (0, *starts, 0), limits, (1, *stride, 1))))
    return windows


@kernel(CONVOLUTION, keys=keys(FLOATS, *CHANNELS_LAST), variant="matmul", condition=is_one_by_one, platforms=["cpu"])
def one_by_one(
    input: Array, weight: Array, bias: Array | None, stride: Ints, padding: Ints, ctx: Context, **_: Any
) -> Array:
    ((_tap, pixels),) = shifted_windows(input, weight.shape[:-2], stride, padding, (1,))
    total = accumulate(
        pixels.reshape(math.prod(pixels.shape[:-1]), pixels.shape[-1]), weight.reshape(weight.shape[-2:]), ctx
    )
    return _biased(total, bias, input).reshape(*pixels.shape[:-1], weight.shape[-1])


@kernel(CONVOLUTION, keys=keys(FLOATS, *CHANNELS_LAST), variant="shifted", condition=is_depthwise, platforms=["cpu"])
def depthwise(
    input: Array, weight: Array, bias: Array | None, stride: Ints, padding: Ints, dilation: Ints, groups: int, **_: Any
) -> Array:
    """Shifted multiply-adds, which XLA fuses into one loop; its own grouped convolution is far slower on a CPU."""
    channels = widen(input) if weight.shape[-1] == groups else jnp.repeat(widen(input), weight.shape[-1] // groups, -1)
    windows = shifted_windows(channels, weight.shape[:-2], stride, padding, dilation)
    total = functools.reduce(operator.add, (window * widen(weight)[tap][0] for tap, window in windows))
    return _biased(total, bias, input)


@kernel("exjax.fold_batch_norm")
def fold_batch_norm(
    filter: Array,
    filter_bias: Array | None,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    eps: float,
) -> tuple[Array, Array]:
    """The filter and the bias of a convolution that also does the batch norm after it, in JAX or in NumPy."""
    xp = running_var.__array_namespace__()
    scale = (1 if weight is None else weight) / xp.sqrt(running_var + eps)
    shift = ((0 if filter_bias is None else filter_bias) - running_mean) * scale + (0 if bias is None else bias)
    return filter * along(scale, 0, filter.ndim), shift
