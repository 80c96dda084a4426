"""Which dtype autocast gives an op's operands, as told by the recorded dtype of its result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from exjax_ir.op_def import op_def
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType, Type


class Autocast(NamedTuple):
    """PyTorch keeps a switch and a dtype for each type of device. A region sets those of one type alone."""

    enabled: frozenset[str]
    dtypes: Mapping[str, np.dtype]

    def within(self, device: str, dtype: np.dtype | None, enabled: bool) -> Autocast:
        devices = self.enabled | {device} if enabled else self.enabled - {device}
        return Autocast(devices, self.dtypes if dtype is None else {**self.dtypes, device: dtype})

    def dtype_on(self, device: str) -> np.dtype:
        return self.dtypes.get(device, np.dtype(np.float16))


OFF = Autocast(frozenset(), dict.fromkeys(["cpu", "hpu", "xla", "maia"], np.dtype(jnp.bfloat16)))


def autocast_dtype(op: str, result: Type, device: str, lower: np.dtype, in_doubt: bool) -> np.dtype | None:
    """`None` where the operands stay as they are. `in_doubt`: the export has already missed a cast before this op."""
    definition = op_def(op)
    schema = definition.schema
    if schema is None or not isinstance(result, TensorType) or schema.written or schema.is_view:
        return None
    if result.dtype == lower:
        return lower if definition.has(Trait.AUTOCAST) else None
    if result.dtype != np.float32:
        return None
    is_listed = f"autocast_{'cpu' if device == 'cpu' else 'cuda'}" in schema.tags and not definition.has(Trait.WIDEST)
    if definition.has(Trait.AUTOCAST) and (is_listed or in_doubt) and "out_dtype" not in schema.parameters:
        return lower
    # Widening is exact, so it is safe for every op whose result is float32, whether autocast lists it or not.
    return result.dtype if is_listed or not in_doubt else None
