"""Types that an export records wrongly. Each is put right, and so are those of all that is computed from it.

A strict export may record an autocast region as if it were off. torch 2.11 and older may give the final state of a
recurrent layer one dim too many.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from exjax.frontends.common.functionalize import Functionalizer, Result
from exjax.frontends.common.strides import Strides
from exjax.frontends.common.variables import Variable, variables_in
from exjax.lowering.infer import infer_types
from exjax_ir.errors import SpecViolationError, UnsupportedError
from exjax_ir.op_def import op_def
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, Type
from exjax_ir.verifier import may_be_equal


class Retyping:
    def __init__(self) -> None:
        self._changed: set[Variable] = set()

    def reaches(self, args: Mapping[str, Any]) -> bool:
        """Whether an operand has another type than the export thought."""
        operands = variables_in(list(args.values())) if self._changed else ()
        return any(not self._changed.isdisjoint(operand.lineage()) for operand in operands)

    def results(
        self, tensors: Functionalizer, op: str, args: Mapping[str, Any], recorded: Sequence[Result], in_doubt: bool
    ) -> list[Result]:
        """The op's true results. `in_doubt`: the record may be wrong for a reason that the caller knows."""
        definition, types = op_def(op), [type for type, _ in recorded]
        if definition.has(Trait.UNIQUE):
            _check_unique(args, types)
        elif definition.schema and not definition.schema.written and (in_doubt or _has_wide_state(args, types)):
            try:
                given = infer_types(op, definition.schema.bind((), {k: tensors.read(v) for k, v in args.items()}))
                types = list(map(_corrected, types, given)) if len(given) == len(types) else types
            except SpecViolationError:
                pass  # if the record is wrong, tracing the node will say so
        return [(new, _fitted(strides, old, new)) for new, (old, strides) in zip(types, recorded)]

    def note(self, variables: Sequence[Variable], results: Sequence[Result], recorded: Sequence[Result]) -> None:
        self._changed.update(v for v, (new, _), (old, _) in zip(variables, results, recorded) if new != old)


def _check_unique(args: Mapping[str, Any], types: Sequence[Type]) -> None:
    """Here torch 2.11 and older record a size of 0 too, which the rest of the graph may have built in."""
    for flag, type in zip(("return_inverse", "return_counts"), types[1:]):
        if args.get(flag) and isinstance(type, TensorType) and type.dtype != np.int64:
            raise UnsupportedError(f"the export records a wrong type for {flag}; export with torch 2.13 or newer")


def _has_wide_state(args: Mapping[str, Any], types: Sequence[Type]) -> bool:
    return "hx" in args and any(isinstance(type, TensorType) and type.rank > 3 for type in types)


def _corrected(recorded: Type, given: Type) -> Type:
    """The export's own expressions for sizes stay where they can."""
    if not isinstance(recorded, TensorType) or not isinstance(given, TensorType):
        return recorded
    return recorded.with_dtype(given.dtype) if may_be_equal(recorded.with_dtype(given.dtype), given) else given


def _fitted(strides: Strides | None, old: Type, new: Type) -> Strides | None:
    if strides is None or old == new or not isinstance(old, TensorType) or not isinstance(new, TensorType):
        return strides
    if old.shape != new.shape:
        strides = replace(strides, sizes=tuple(size if isinstance(size, int) else None for size in new.shape)).hidden()
    return replace(strides, dtype=new.dtype)
