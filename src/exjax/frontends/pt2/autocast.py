"""Which dtype autocast gives an op's operands, as told by the recorded dtype of its result."""

import numpy as np

from exjax_ir.op_def import op_def
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, Type


def autocast_dtype(op: str, result: Type, lower: np.dtype) -> np.dtype | None:
    """`None` where the operands stay as they are."""
    definition = op_def(op)
    schema = definition.schema
    if schema is None or not isinstance(result, TensorType) or schema.written or schema.is_view:
        return None
    if result.dtype == lower:
        return lower if definition.has(Trait.AUTOCAST) else None
    # Widening is exact, so it is safe for every op whose result is float32, whether autocast lists it or not.
    return result.dtype if result.dtype == np.float32 else None
