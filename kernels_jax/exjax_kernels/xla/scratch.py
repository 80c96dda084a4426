"""Results that only a vendor's own backward op reads: seeds, workspaces and debugging masks."""

from typing import Any

import jax.numpy as jnp

from exjax_ir.errors import UnsupportedError
from exjax_ir.types import TensorType, Type
from exjax_kernels.context import Context
from exjax_kernels.dtypes import canonical


def recorded_types(ctx: Context) -> list[Type]:
    """The types of such results differ between vendors and versions of PyTorch, so only the export knows them."""
    if ctx.node is None or not ctx.node.types:
        raise UnsupportedError("its side results depend on the device that it was exported on")
    return list(ctx.node.types)


def with_scratch(ctx: Context, *results: Any) -> list[Any]:
    """`results`, with zeros for each that is `None`, and for those that the op has after them."""

    def blank(type: Type) -> Any:
        if not isinstance(type, TensorType):
            return getattr(type, "value", 0)
        return jnp.zeros([size if isinstance(size, int) else 0 for size in type.shape], canonical(type.dtype))

    given = dict(enumerate(results))
    return [blank(type) if given.get(i) is None else given[i] for i, type in enumerate(recorded_types(ctx))]
