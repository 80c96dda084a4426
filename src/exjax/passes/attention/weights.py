"""From the weights that multiply the values, back through dropout and the softmax to the scores."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from exjax.passes.patterns import Pattern, Var, op
from exjax.passes.rewrite import Rewriter
from exjax_ir.graph import Node, Value
from exjax_ir.traits import Trait

SOFTMAXES = ("aten.softmax.int", "aten._softmax.default", "aten._safe_softmax.default")


def _on_last_dim(node: Node) -> bool:
    dims, rank = node.args["dim"], node.tensors[0].tensor.rank
    return dims in (-1, rank - 1, (-1,), (rank - 1,))


def _last_dim(*ops: str | Trait, **args: object) -> Pattern:
    return op(*ops, **args).where(_on_last_dim)


def _is_share(p: object) -> bool:
    return isinstance(p, int | float) and 0 <= p < 1


_SOFTMAX = _last_dim(*SOFTMAXES, self=Var("scores")).used_once().named("softmax")
_DROPOUT = op("aten.dropout.default", "aten.native_dropout.default", p=_is_share, train=True)
# `_safe_softmax`, decomposed.
_IS_HIDDEN = op("aten.eq.Scalar", self=Var("tested"), other=-math.inf).used_once()
_SEES = _last_dim("aten.any.dim", self=op("aten.logical_not.default", self=_IS_HIDDEN), keepdim=True)
_SAFE = op(
    "aten.where.self",
    condition=op("aten.logical_not.default", self=_SEES),
    self=op("aten.full_like.default", fill_value=0).used_once().named("zeros"),
    other=_last_dim(*SOFTMAXES, self=Var("scores")).named("softmax"),
)
_LARGEST = _last_dim("aten.max.dim", "aten.amax.default", self=Var("tested"), keepdim=True).used_once()
_SHIFTED = op("aten.sub.Tensor", self=Var("scores"), other=op("aten.detach.default", self=_LARGEST).if_any(), alpha=1)
_MERGED = op(Trait.RESHAPE, self=Var("scores")).where(lambda node: node.output.tensor.rank == 3)
_ALL_BUT_LAST = _last_dim(Trait.SLICES, start=lambda start: start in (0, None), end=-1, step=1)
_WITH_SINKS = _last_dim(
    "aten.cat.default", tensors=lambda parts: len(parts) == 2 and parts[1].tensor.shape[-1:] == (1,)
)


class Weights(NamedTuple):
    """`sinks` is a column that joins the scores for the softmax. `dtypes` are all that the weights pass through."""

    scores: Value
    safe: bool
    dropout_p: float
    sinks: Value | None
    dtypes: frozenset[np.dtype]


def find_weights(b: Rewriter, weights: Value) -> Weights | None:
    """None unless only the product reads them: a model may also return them."""
    dtypes, dropout_p, has_sinks = {weights.tensor.dtype}, 0.0, False
    while (node := weights.node) and b.uses(weights) == 1 and b.may_look_through(node) and node.tensors:
        before = node.tensors[0]
        if _DROPOUT.matches(node) and not dropout_p and not any(map(b.uses, node.outputs[1:])):
            dropout_p = node.args["p"]
        elif _ALL_BUT_LAST.matches(node) and not has_sinks:
            has_sinks = True
        elif not node.has(Trait.CAST, Trait.RESHAPE) or before.tensor.shape[-2:] != weights.tensor.shape[-2:]:
            break
        weights = before
        dtypes.add(weights.tensor.dtype)

    if found := _SOFTMAX.match(weights, b):
        safe, uses = found["softmax"].op == "aten._safe_softmax.default", 1
    elif (found := _SAFE.used_once().match(weights, b)) and found["tested"] is found["scores"]:
        safe, uses = True, 2
        if b.uses(found["softmax"].output) != 1 + (found["zeros"].args["self"] is found["softmax"].output):
            return None
    else:
        return None
    scores, sinks = found["scores"], None
    if b.uses(scores) != uses:
        return None
    if (found := _SHIFTED.match(scores, b)) and found["tested"] is found["scores"] and not safe:
        scores = found["scores"]
        if b.uses(scores) != 2:
            return None
    if has_sinks:
        if not (found := _WITH_SINKS.named("cat").match(scores, b)):
            return None
        scores, sinks = found["cat"].args["tensors"]
        if b.uses(scores) != 1:
            return None
    # A model may add its masks by heads, and then merge the heads with the batch again.
    found = _MERGED.match(scores, b)
    if found and b.uses(found["scores"]) == 1 and found["scores"].tensor.shape[2:] == scores.tensor.shape[1:]:
        scores = found["scores"]
    return Weights(scores, safe, dropout_p, sinks, frozenset(dtypes))
