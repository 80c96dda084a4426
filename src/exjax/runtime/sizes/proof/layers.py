"""Rules for layers that slide along a dim, and for ops that work along other dims than the padded ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from exjax.runtime.sizes.proof.facts import READS_PADDING, REAL, Facts, Unproven, any_of, combined
from exjax.runtime.sizes.proof.intervals import ANYTHING, Interval
from exjax.runtime.sizes.proof.pointwise import pointwise
from exjax.runtime.sizes.proof.step import Results, Rules, Step, by_op, entry_for
from exjax_ir.graph import Value, values_in
from exjax_ir.shape.sizes import call
from exjax_ir.traits import Trait

rules = Rules()


class _Window(NamedTuple):
    """`span` is the distance from its first element to its last, and the first window starts `before` the tensor."""

    span: Any
    stride: Any = 1
    before: Any = 0
    may_overhang: bool = False


def _each(numbers: Any, count: int) -> list[Any]:
    numbers = list(numbers) if isinstance(numbers, tuple) else [numbers]
    if not all(isinstance(number, int) for number in numbers):
        raise Unproven("has a window of a dynamic size")
    return numbers * count if len(numbers) == 1 else numbers


def _slid(step: Step, source: Value, windows: Sequence[_Window], is_neutral: Callable[[Interval], bool]) -> Facts:
    """`windows` are for the last dims. Padding that `is_neutral` counts as the op's own does beyond the end."""
    facts, rank = step.facts(source), source.tensor.rank
    dims = range(rank - len(windows), rank)
    axes = [axis for dim in dims if (axis := facts.along(dim))]
    is_harmless = bool(axes) and all(axis.is_whole for axis in axes) and is_neutral(facts.padding(dims))
    step.risks_nan |= is_harmless and facts.padding(dims).nan
    is_transposed = step.node.has(Trait.TRANSPOSED) or step.args.get("transposed")
    for axis in axes:
        window, size = windows[axis.dim - dims[0]], step.shape[axis.dim]
        if is_harmless or (axis.is_whole and not window.may_overhang and not is_transposed):
            real = size
        elif is_transposed:
            real = axis.real * window.stride - window.before
        else:
            real = (axis.real + window.before - window.span - 1) // window.stride + 1
        facts = facts.with_axis(axis.resized(size, real, step.node))
    return Facts.of(facts.axes, ANYTHING)


@rules.on(Trait.CONVOLUTION)
def _convolution(step: Step) -> Facts:
    input, weight = step.args["input"], step.args["weight"]
    count = weight.tensor.rank - 2
    if any(step.facts(value).axes for value in step.node.tensors[1:]):
        raise Unproven("has a padded filter")
    step.require_unpadded(step.facts(input), [input.tensor.rank - count - 1])
    spans = [(size - 1) * gap for size, gap in zip(weight.tensor.shape[2:], _each(step.args["dilation"], count))]
    padding = step.args["padding"]
    if padding == "same":
        windows = [_Window(span, 1, span // 2, span != 0) for span in spans]
    else:
        strides, margins = _each(step.args["stride"], count), _each(0 if padding == "valid" else padding, count)
        windows = [_Window(span, stride, margin, margin > 0) for span, stride, margin in zip(spans, strides, margins)]
    # Quantized integers stand for zero by their zero point.
    return _slid(step, input, windows, lambda held: held.is_only(0) and not step.node.has(Trait.QUANTIZED))


_POOLED_DIMS = by_op(
    {f"max_pool{n}d max_pool{n}d_with_indices avg_pool{n}d": n for n in (1, 2, 3)} | {"exjax::quantized_avg_pool2d": 2}
)


@rules.on(Trait.POOL)
def _pool(step: Step) -> list[Facts | Unproven]:
    args, count = step.args, entry_for(step.node, _POOLED_DIMS)
    sizes, margins, gaps = (_each(args.get(name, 1), count) for name in ("kernel_size", "padding", "dilation"))
    windows = [
        _Window((size - 1) * gap, stride, margin, margin > 0 or args["ceil_mode"])
        for size, gap, stride, margin in zip(sizes, gaps, _each(args["stride"], count) or sizes, margins)
    ]

    def is_neutral(held: Interval) -> bool:
        if "count_include_pad" not in args:
            return held.numeric.high <= step.facts(args["self"]).held[REAL].numeric.low
        has_fixed_divisor = args["count_include_pad"] and not args["ceil_mode"]
        return held.is_only(0) and has_fixed_divisor and not step.node.has(Trait.QUANTIZED)

    results: list[Facts | Unproven] = [_slid(step, args["self"], windows, is_neutral)]
    return results + [Unproven("counts the padded places")] * (len(step.node.outputs) - 1)


@rules.on("unfold unfold_copy")
def _unfold(step: Step) -> Facts:
    source = step.args["self"]
    (dim,) = step.dims(source, step.args["dimension"]) or [0]
    (size,), (stride,) = _each(step.args["size"], 1), _each(step.args["step"], 1)
    later = [_Window(0)] * (source.tensor.rank - 1 - dim)
    return _slid(step, source, [_Window(size - 1, stride), *later], lambda _: False)


@rules.on("diff")
def _diff(step: Step) -> Facts:
    source = step.args["self"]
    facts, (dim,) = step.facts(source), step.dims(source, step.args["dim"])
    ends = [step.facts(value) for value in step.node.tensors[1:]]
    axis = facts.along(dim)
    if any(end.places([dim]) for end in ends) or (axis and step.args["append"]):
        raise Unproven(READS_PADDING)
    if axis:
        size = step.shape[dim]
        facts = facts.with_axis(axis.resized(size, size + call("-", axis.real, axis.size), step.node))
    return combined([facts, *ends], lambda *_: ANYTHING)


@rules.on(Trait.RECURRENT)
def _recurrent(step: Step) -> list[Facts | Unproven]:
    facts, time = step.facts(step.args["input"]), int(step.args["batch_first"])
    step.require_unpadded(facts, [2])
    if facts.along(time) and step.args["bidirectional"]:
        raise Unproven("starts its backward direction in the padded places")
    states = [step.facts(value) for value in values_in(step.args["hx"])]
    for state in states:
        step.require_unpadded(state, [0, 2])
    initial = [state.moved({1: 1 - time}) for state in states]
    outputs = combined([facts, *initial], lambda *_: ANYTHING)
    last = Unproven("ends in the padded places") if facts.along(time) else outputs.moved({1 - time: 1})
    return [outputs, *[last] * (len(step.node.outputs) - 1)]


@rules.on("higher_order::scan higher_order::map_impl")
def _loop(step: Step) -> list[Facts | Unproven]:
    """A loop over the first dim of its `xs` meets the padding last, and its body sees no padded dim."""
    sequences = step.args["xs"]
    for value in step.node.tensors:
        is_only_sequence = step.node.tensors.count(value) == sequences.count(value)
        step.require_unpadded(step.facts(value), range(is_only_sequence, value.tensor.rank))
    steps = combined([step.facts(value) for value in sequences], lambda *_: ANYTHING)
    steps.along(0)
    carried = len(step.args.get("init", ()))
    return [*[Unproven("ends in the padded places")] * carried, *[steps] * (len(step.node.outputs) - carried)]


def _apart(step: Step, mixed: Callable[[Value], Collection[int]], moves: bool = False) -> list[Facts]:
    """For an op that mixes only these dims of each operand, and keeps the others in their order.

    If it only `moves` elements, the padding holds what it held.
    """
    operands = [(value, step.facts(value)) for value in step.node.tensors]
    for value, facts in operands:
        step.require_unpadded(facts, mixed(value))
    results = []
    for result in step.node.outputs:
        lined_up, dims = [], step.ledger.padded_dims(result)
        for value, facts in operands:
            own = step.ledger.padded_dims(value)
            if own and len(own) != len(dims):
                raise Unproven(READS_PADDING)
            lined_up.append(facts.moved(dict(zip(own, dims))))
        results.append(combined(lined_up, any_of if moves else lambda *_: ANYTHING))
    return results


def _named_dims(step: Step) -> Callable[[Value], list[int]]:
    dims = step.args.get("dim", step.args.get("dims"))
    return lambda value: step.dims(value, dims)


@rules.on("chunk split split_copy unbind unbind_copy flip roll")
def _moves_along(step: Step) -> list[Facts]:
    return _apart(step, _named_dims(step), moves=True)


@rules.on(Trait.STACKS)
def _stack(step: Step) -> list[Facts]:
    return _apart(step, lambda _: (), moves=True)


@rules.on(Trait.ONLY_ALONG_DIM, "median.dim kthvalue scatter scatter_add scatter_reduce exjax::round_groups")
def _along(step: Step) -> list[Facts]:
    def layout(value: Value) -> tuple[Any, ...]:
        return tuple(size if step.ledger.varies(size) else None for size in value.tensor.shape)

    if len(set(map(layout, step.node.tensors))) > 1:
        raise Unproven(READS_PADDING)
    return _apart(step, _named_dims(step))


def _last(count: int) -> Callable[[Value], range]:
    return lambda value: range(value.tensor.rank - count, value.tensor.rank)


@rules.on(Trait.ROW_NORM, "native_layer_norm _fused_rms_norm")
def _row_norm(step: Step) -> list[Facts]:
    return _apart(step, _last(len(step.args["normalized_shape"])))


@rules.on(
    "exjax::narrow_linear exjax::quantized_linear",
    "quantized_decomposed::choose_qparams_per_token quantized_decomposed::choose_qparams_per_token_asymmetric",
)
def _by_token(step: Step) -> list[Facts]:
    return _apart(step, _last(1))


def _by_block(step: Step, block: Sequence[Any]) -> list[Facts]:
    dims = [dim for dim, size in enumerate(block) if size != 1]
    return _apart(step, lambda value: dims if value is step.args["input"] else ())


@rules.on("torchao::choose_qparams_affine")
def _scales_by_block(step: Step) -> list[Facts]:
    return _by_block(step, step.args["block_size"])


@rules.on("exjax::quantize exjax::dequantize")
def _conversion(step: Step) -> Results:
    quantization = step.args["quantization"]
    return _by_block(step, quantization.block) if quantization.block or quantization.is_packed else pointwise(step)


@rules.on("batch_norm prelu _prelu_kernel")
def _by_channel(step: Step) -> list[Facts]:
    first = step.node.tensors[0]
    is_fixed = not step.args.get("training")
    return _apart(step, lambda value: [1] if value is first and is_fixed else range(value.tensor.rank))


@rules.on(Trait.PER_SAMPLE)
def _by_sample(step: Step) -> list[Facts]:
    return _apart(step, lambda value: range(not step.args.get("training"), value.tensor.rank))
