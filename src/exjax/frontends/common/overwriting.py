"""A write to a view in which several elements lie at one address, as the windows of `unfold` do."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from exjax.frontends.common.variables import Variable, Variables
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Value
from exjax_ir.op_def import op_def
from exjax_ir.traits import Trait


def written_elements(tensors: Variables, op: str, args: Mapping[str, Any], target: Variable) -> Value | None:
    """Which elements of `target` the in-place form of `op` writes; `None` if all can be written back.

    An element that is left alone must not be written back, or its old value would compete with its twin's new one.
    """
    if args.get("self") is not target or not any(v.view.may_repeat for v in target.lineage() if v.view):
        return None
    overlaps = target.strides.overlaps() if target.strides else None
    definition = op_def(op)
    if overlaps is False or definition.has(Trait.IDEMPOTENT, Trait.RANDOM):
        return None
    if definition.has(Trait.REPLACES_SOME) and not args.get("accumulate"):
        return _replaced(tensors, op, args, target)
    if overlaps:
        raise UnsupportedError(
            "this op updates a view whose elements overlap in memory, and the result depends on the order in which "
            "PyTorch happens to visit them; clone the view first, or sum over windows with index_add_() or fold()"
        )
    return None


def _replaced(tensors: Variables, op: str, args: Mapping[str, Any], target: Variable) -> Value:
    """An element is replaced unless the op leaves it 0 among zeros, and 1 among ones."""
    add, old = tensors.builder.add, tensors.read(target)
    operands, flags = {key: tensors.read(argument) for key, argument in args.items()}, old.tensor.with_dtype(np.bool_)
    changes = []
    for fill in "aten.zeros_like.default", "aten.ones_like.default":
        before = add(fill, old.type, self=old)
        after = add(op, old.type, **{**operands, "self": before})
        changes.append(add("aten.ne.Tensor", flags, self=after, other=before))
    return add("aten.logical_or.default", flags, self=changes[0], other=changes[1])
