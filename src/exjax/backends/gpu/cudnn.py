"""cuDNN's fused attention, as JAX offers it. Operands are [batch, positions, heads, width], and of one width.

What it gives past the lengths, or for a query that sees no key, is undefined. Nor does it hide a NaN among the values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType

from exjax_ir.graph import Node
from exjax_kernels import features, jax_private
from exjax_kernels.context import Context
from exjax_kernels.dtypes import HALVES
from exjax_kernels.primitive import FastLayer

ALIGNMENT = 8  # of widths, and of the rows of a bias
_LEAST_VERSION = 91002  # cuDNN itself refuses attention in 9.10.0 and 9.10.1
_MOST_BLOCKS = 65535  # along the dims of a CUDA grid that rows and heads take

Call = Callable[..., Array]


@dataclass(frozen=True)
class CudnnLayer(FastLayer):
    """`platform` and `precision` are for its plain function."""

    platform: str
    precision: lax.Precision

    @property
    def ctx(self) -> Context:
        return Context(self.platform, self.precision)

    def takes(self, arrays: Sequence[Array]) -> bool:
        """XLA splits them between devices, or else `shard_map` has. Then no gradient may need a sum over devices."""
        types = [jax.typeof(array) for array in arrays]
        axes = {axis for type in types for axis in type.sharding.mesh.axis_types}
        if axes != {AxisType.Manual}:
            return axes <= {AxisType.Auto}
        floats = (type for type in types if jnp.issubdtype(type.dtype, jnp.floating))
        varying = frozenset().union(*(type.manual_axis_type.varying for type in types))
        return all(type.manual_axis_type.varying == varying for type in floats)

    def runs_in(self, lowering: Any) -> bool:
        return jax_private.runs_here_on_cuda(lowering) and jax_private.cudnn_version() >= _LEAST_VERSION


def may_serve(node: Node) -> bool:
    """It takes half types, and a scale that keeps the largest score the largest.

    It has no soft cap, and its dropout would draw the same numbers at every call.
    """
    dtypes, scale = {node.args[name].tensor.dtype for name in ("query", "key", "value")}, node.args["scale"]
    is_positive = scale is None or (isinstance(scale, int | float) and scale > 0)
    is_plain = node.args.get("softcap") is None and not node.args.get("dropout_p")
    return len(dtypes) == 1 and dtypes.pop() in HALVES and is_positive and is_plain


def takes_shapes(query: Array, key: Array, value: Array) -> bool:
    """Of [batch, heads, positions, width]. Only Hopper has the gradient of heads that are wider than 128."""
    arrays = query, key, value
    if not all(x.ndim == 4 and all(isinstance(size, int) and size for size in x.shape) for x in arrays):
        return False
    batch, heads = query.shape[:2]
    are_alike = key.shape[:3] == value.shape[:3] and key.shape[0] == batch and heads % key.shape[1] == 0
    widest = 256 if int(features.compute_capability()) == 9 else 128
    return are_alike and max(x.shape[3] for x in arrays) <= widest and max(batch * key.shape[1], heads) <= _MOST_BLOCKS


def hidden_bias(dtype: np.dtype) -> float:
    """Hides a score. cuDNN may overflow on a number that is nearer to the type's limit."""
    return -(2.0**15) if dtype == np.float16 else -(2.0**41)


def attention(**options: Any) -> Call:
    """A function of queries, keys, values and perhaps a bias. `options` are `jax.nn.dot_product_attention`'s."""
    return lambda *arrays: jax.nn.dot_product_attention(*arrays, **options, implementation="cudnn")


def with_logsumexp(call: Call, *arrays: Array) -> tuple[Array, Array]:
    """The result, and that of each query's scores as [batch, heads, queries]. Both lengths must be even.

    JAX's `return_residual` rounds it to the half type, so it is taken from what JAX saves for the gradient.
    """
    result, pull_back = jax.vjp(call, *arrays)
    [logsumexp] = (array for array in jax.tree.leaves(pull_back) if array.dtype == np.float32)
    return result, logsumexp


def gradients(call: Call, arrays: Sequence[Array], result: Array, logsumexp: Array, gradient: Array) -> list[Array]:
    """JAX has no public backward, so the forward is traced again. Nothing reads what that gives, and XLA drops it."""
    repeated, pull_back = jax.vjp(call, *arrays)

    def saved(array: Array) -> Array:
        return result if array is repeated else logsumexp if array.dtype == np.float32 else array

    return list(jax.tree.map(saved, pull_back)(gradient))


def padded(array: Array, axis: int, size: int) -> Array:
    """With zeros, up to that size."""
    if array.shape[axis] == size:
        return array
    return jnp.pad(array, [(0, size - old if dim == axis else 0) for dim, old in enumerate(array.shape)])


def aligned(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple
