"""The `_foreach_*` ops, which optimizers and gradient clipping use: one op on each item of some lists."""

from functools import partial
from typing import Any

from jax import Array

from exjax_ir.op_def import find_schema
from exjax_ir.schema import overloads
from exjax_kernels.call import call_op
from exjax_kernels.context import Context
from exjax_kernels.registry import kernel
from exjax_kernels.xla.tables import aten

_NAMESAKES = aten(
    "abs acos add.Tensor addcdiv addcmul asin atan ceil clamp_max.Tensor clamp_min.Tensor clone copy cos cosh "
    "div.Tensor erf erfc exp expm1 floor frac lerp.Tensor lgamma log log10 log1p log2 max mm mul.Tensor neg "
    "pow.Tensor_Tensor reciprocal round rsqrt sigmoid sign sin sinh sqrt sub.Tensor tan tanh trunc zero"
)
# The op for one item, by the name that follows `_foreach_`.
ITEM_OPS = {op.split(".")[1]: op for op in _NAMESAKES} | {
    "maximum": "aten.clamp_min.Tensor",
    "minimum": "aten.clamp_max.Tensor",
    "norm": "aten.linalg_vector_norm.default",
    "powsum": "aten.linalg__powsum.default",
}


def for_each(op: str, ctx: Context, **args: Any) -> list[Array]:
    """An argument goes to the parameter of its name, or else of its position. `scalars` may be a tensor of them."""
    schema = find_schema(op)
    assert schema
    names = [name if name in schema.parameters else at for name, at in zip(args, schema.parameters)]
    lists = {name for name, value in args.items() if isinstance(value, tuple | list) or name == "scalars"}
    count = next(len(value) for name, value in args.items() if name in lists)
    items = ([value[index] if name in lists else value for name, value in args.items()] for index in range(count))
    return [call_op(op, dict(zip(names, item, strict=True)), ctx) for item in items]


for _name, _op in ITEM_OPS.items():
    kernel(*(op for op in overloads(f"aten._foreach_{_name}") if not op.endswith("out")))(partial(for_each, _op))
