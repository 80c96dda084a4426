"""Build `exjax.attention` from what a model says: its operands before they were repeated, and its masks taken apart."""

from __future__ import annotations

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from exjax.passes.attention.conditions import ALWAYS, Condition
from exjax.passes.attention.elements import WHOLE_SLICE, Scores
from exjax.passes.attention.masks import Added, Flags, take_apart
from exjax.passes.attention.reading import Reader
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter
from exjax_ir.graph import Argument, Value
from exjax_ir.shape.sizes import quotient
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType

ATTENTION = "exjax.attention"
_BOOL = np.dtype(np.bool_)
_CAST = op(Trait.CAST, self=Var("source"))
_RESHAPE = op(Trait.RESHAPE, self=Var("source"))
_REPEATED = op(Trait.RESHAPE, self=op(Trait.EXPAND, self=Var("spread")).named("expand"))
_INTERLEAVED = op("aten.repeat_interleave.self_int", self=Var("source"), dim=lambda dim: dim in (1, -3))


@dataclass
class Call:
    """Operands are [batch, heads, positions, width], and have one type."""

    query: Value
    key: Value
    value: Value
    scale: float
    safe: bool
    masks: list[Added | Flags] = field(default_factory=list)
    seen: Condition = ALWAYS
    dropout_p: float = 0.0
    softcap: float | None = None
    sinks: Value | None = None


def attend(reader: Reader, call: Call, type: TensorType) -> Value | None:
    b = reader.scores.b
    parts = take_apart(reader, call.masks, call.seen, type.dtype, call.sinks is not None)
    if parts is None:
        return None
    key, value = _unrepeated(b, call.key), _unrepeated(b, call.value)
    if key.tensor.shape[1] != value.tensor.shape[1]:
        key, value = call.key, call.value
    args: dict[str, Argument] = {"query": call.query, "key": key, "value": value, "scale": call.scale}
    args |= {"safe": call.safe or parts.uniform is not None, "softcap": call.softcap, "sinks": call.sinks}
    result = b.add(ATTENTION, type, **args, **parts.args, dropout_p=call.dropout_p)
    if parts.uniform is None:
        return result
    if not isinstance(parts.uniform, Added) or not b.target.is_trainable:
        mean = _for_each_head(b, _mean(reader.scores, value), type)
    elif call.softcap:
        lowest = reader.scores.full((1, 1, 1, 1), float(jnp.finfo(np.float32).min), np.float32)
        mean = b.add(ATTENTION, type, **args, attn_mask=lowest)
    else:
        mean = _mean_with_gradient(reader.scores, call, key, value, type)
    sees = _sees_a_key(reader.scores, parts.args, type)
    return b.add("aten.where.self", type, condition=sees, self=result, other=mean)


def _unrepeated(b: Rewriter, x: Value) -> Value:
    """Keys or values as they were before the model repeated them for each group of heads."""
    if found := _CAST.match(x, b):
        source = _unrepeated(b, found["source"])
        return x if source is found["source"] else b.cast(source, x.tensor.dtype)
    batch, heads, *rest = x.tensor.shape
    if (found := _INTERLEAVED.match(x, b)) and isinstance(heads, int) and heads:
        return found["source"]
    if found := _REPEATED.match(x, b):
        spread = _before_slices(b, found["spread"])
        source = view["source"] if (view := _RESHAPE.match(spread, b)) else spread
        match found["expand"].output.tensor.shape:
            case (_, int() as groups, int() as copies, _, _) as expanded if groups * copies == heads != 0:
                shapes = source.tensor.shape, spread.tensor.shape, expanded
                if shapes == ((batch, groups, *rest), (batch, groups, 1, *rest), (batch, groups, copies, *rest)):
                    return _before_slices(b, source)
    return x


def _before_slices(b: Rewriter, x: Value) -> Value:
    """An export with dynamic sizes has a node for each colon in `x[:, :, None]`."""
    return _before_slices(b, found["source"]) if (found := WHOLE_SLICE.match(x, b)) else x


def _sees_a_key(scores: Scores, args: dict[str, Argument], type: TensorType) -> Value:
    """For each query. One head of attention to values of one shows it, for all layers, and makes no square mask."""
    mask, (_, _, queries, keys) = args["attn_mask"], scores.shape
    others = [argument for name, argument in args.items() if name not in ("attn_mask", "fills")]
    if isinstance(mask, Value) and all(argument is None for argument in others):
        rows = mask.tensor.with_shape((*mask.tensor.shape[:3], 1))
        return scores.add("aten.any.dim", rows, self=mask, dim=3, keepdim=True)
    batch, heads = scores.shape[0], mask.tensor.shape[1] if isinstance(mask, Value) else 1
    query, ones = (scores.full((batch, heads, length, 8), 1, type.dtype) for length in (queries, keys))
    seen = scores.add(ATTENTION, query.type, query=query, key=ones, value=ones, scale=1.0, safe=True, **args)
    return scores.add("aten.any.dim", TensorType(_BOOL, (batch, heads, queries, 1)), self=seen, dim=3, keepdim=True)


def _mean(scores: Scores, value: Value) -> Value:
    """Of no values it is zero, as their weighted sum is."""
    batch, heads, keys, width = value.tensor.shape
    type = value.tensor.with_shape((batch, heads, 1, width))
    mean = scores.b.add("aten.mean.dim", type, self=value, dim=(2,), keepdim=True)
    if isinstance(keys, int) and keys:
        return mean
    has_keys = scores.full((1, 1, 1, 1), scores.size(keys), _BOOL)
    return scores.b.add("aten.where.ScalarOther", type, condition=has_keys, self=mean, other=0.0)


def _for_each_head(b: Rewriter, x: Value, type: TensorType) -> Value:
    (batch, groups, *rest), heads = x.tensor.shape, type.shape[1]
    if groups in (1, heads):
        return x
    repeated = x.tensor.with_shape((batch, heads, *rest))
    return b.add("aten.repeat_interleave.self_int", repeated, self=x, repeats=quotient([heads], [groups]), dim=1)


def _mean_with_gradient(scores: Scores, call: Call, key: Value, value: Value, type: TensorType) -> Value:
    """The mask rounds every score away, but PyTorch's gradient still reaches them.

    With equal weights, the result changes by `query @ keyᵀ @ (value - mean) * scale / keys`, which is linear in the
    length if multiplied from the right. That is added and then taken away again, with no gradient.
    """
    b, (batch, groups, keys, width) = scores.b, key.tensor.shape
    mean, plain = _mean(scores, value), value.tensor.with_layout(())
    centred = b.add("aten.sub.Tensor", plain, self=value, other=mean)
    shares = b.add("aten.div.Tensor", plain, self=centred, other=scores.size(keys))
    shares = b.add("aten.detach.default", plain, self=shares)
    columns = b.add("aten.mT.default", key.tensor.with_shape((batch, groups, width, keys)), self=key)
    square = type.with_shape((batch, groups, width, type.shape[3]))
    slopes = b.add("aten.matmul.default", square, self=columns, other=shares)
    slopes = b.add("aten.mul.Tensor", square, self=slopes, other=call.scale)
    change = b.add("aten.matmul.default", type, self=call.query, other=_for_each_head(b, slopes, type))
    nothing = b.add("aten.sub.Tensor", type, self=change, other=b.add("aten.detach.default", type, self=change))
    return b.add("aten.add.Tensor", type, self=nothing, other=_for_each_head(b, mean, type))
