"""Attention on a mesh, where each device runs it for its own rows and heads.

XLA would gather the operands of a call that it cannot look into. JAX's rule for cuDNN's call raises an error unless
queries, keys and values happen to be split alike, and does not reach the reshapes and conditionals around it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from exjax_kernels.settings import standard_settings

Local = Callable[..., Sequence[Array]]


def by_rows_and_heads(function: Local, *arrays: Array | None, sums: bool = False) -> list[Array]:
    """Operands and results are [batch or 1, heads or 1, ...], and the first two operands are the queries and keys.

    It `sums` a result of size 1 along a dim that is split, such as the gradient of keys that all heads share.
    """
    present, structure = jax.tree.flatten(arrays)

    def local(*present: Array) -> tuple[Array, ...]:
        with standard_settings():
            return tuple(function(*jax.tree.unflatten(structure, present)))

    def partition(mesh: Mesh, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        axes = _split_axes(mesh, *operands[:2])

        def sharding(array: Any) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*(a if a and n > 1 else None for a, n in zip(axes, array.shape))))

        def summed(result: Array, whole: Any) -> Array:
            shared = tuple(axis for names, size in zip(axes, whole.shape) if size == 1 for axis in names)
            return lax.psum(result, shared) if sums and shared else result

        def on_each(*present: Array) -> tuple[Array, ...]:
            return tuple(map(summed, local(*present), results))

        return mesh, on_each, tuple(map(sharding, results)), tuple(map(sharding, operands))

    partitioned = custom_partitioning(local)
    partitioned.def_partition(partition, sharding_rule=_rule)
    return list(partitioned(*present))


def split_alike(query: Array, key: Array, arrays: Sequence[Array]) -> list[Array]:
    """The arrays, with their rows and heads split as those of the queries and keys are."""
    return by_rows_and_heads(lambda query, key, *arrays: arrays, query, key, *arrays)


def _split_axes(mesh: Mesh, query: Any, key: Any) -> list[tuple[str, ...]]:
    """The mesh's axes for rows and for heads. The keys decide, since they may be a whole cache."""
    chosen: list[tuple[str, ...]] = []
    for dim in (0, 1):
        size = key.shape[dim] if key.shape[dim] > 1 else query.shape[dim]
        names = _axes(key, dim) or _axes(query, dim)
        divides = size % math.prod(mesh.shape[name] for name in names) == 0
        is_free = all(set(names).isdisjoint(other) for other in chosen)
        chosen.append(names if divides and is_free else ())
    return chosen


def _axes(array: Any, dim: int) -> tuple[str, ...]:
    entry = (*array.sharding.spec, None, None)[dim]
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _rule(mesh: Mesh, operands: Sequence[Any], results: Sequence[Any]) -> tuple[str, dict[str, int]]:
    """Tells XLA which dims are split together, in the notation of einsum. Each other dim has a name of its own."""
    heads, shared = operands[0].shape[1], operands[1].shape[1]
    is_grouped = 1 < shared < heads

    def dims(shape: Sequence[int], name: str) -> str:
        names = [f"{name}_{dim}" for dim in range(len(shape))]
        if shape[0] > 1:
            names[0] = "row"
        if shape[1] > 1:
            names[1] = "(head group)" if is_grouped and shape[1] == heads else "head"
        return " ".join(names)

    sides = (
        ", ".join(dims(array.shape, f"{side}{index}") for index, array in enumerate(arrays))
        for side, arrays in {"operand": operands, "result": results}.items()
    )
    return " -> ".join(sides), {"group": heads // shared} if is_grouped else {}
