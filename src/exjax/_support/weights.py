"""Handing weights to a device, while holding them only once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from exjax._support.deferred import Deferred, blocks
from exjax._support.mapped import file_of
from exjax._support.memory import require_memory

ALIGNMENT = 64  # bytes, at which XLA's CPU client adopts an array


def owned(weight: Any, dtype: Any = None) -> np.ndarray:
    """A copy that outlives the weight's file, aligned so that XLA's CPU client adopts it without a second one."""
    dtype = np.dtype(dtype or weight.dtype)
    size = weight.size * dtype.itemsize
    require_memory(size, f"a weight of the shape {weight.shape}")
    memory = np.empty(size + ALIGNMENT, np.uint8)
    copy = memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(weight.shape)
    for start, block in blocks(weight):
        np.atleast_1d(copy)[start : start + len(block)] = block
    return copy


def place_computed(compute: Callable[..., Sequence[np.ndarray]], weights: Sequence[Any]) -> list[jax.Array]:
    """What `compute` makes of the weights where they lie, on the device. A result of its own is not copied."""
    arrays = [np.asarray(weight) for weight in weights]
    files = set(filter(None, map(file_of, arrays)))
    for file in files:
        file.check()
    require_memory(sum(array.nbytes for array in arrays), "preparing a weight")
    results = compute(*arrays)
    for file in files:
        file.release()
        file.check_unchanged()

    def is_ready(result: np.ndarray) -> bool:
        is_aligned = result.flags.c_contiguous and result.ctypes.data % ALIGNMENT == 0
        return is_aligned and not any(np.may_share_memory(result, array) for array in arrays)

    return [jax.device_put(result if is_ready(result) else owned(result)) for result in results]


def place(weight: Any, where: Any = None) -> jax.Array:
    """The weight on a device or a sharding, sharing no memory that someone else can write."""
    if getattr(weight, "committed", False) and weight.sharding == where:
        return weight
    if isinstance(where, jax.sharding.NamedSharding) and not _can_reshard(weight, where):
        # Each device gets only its shard, and each process reads only the shards of its own devices.
        whole = weight if isinstance(weight, Deferred) else np.asarray(weight)
        return jax.make_array_from_callback(whole.shape, where, lambda index: owned(whole[(*index, ...)]))  # type: ignore[arg-type, misc]
    return jax.device_put(weight if isinstance(weight, jax.Array) else owned(weight), where)


def _can_reshard(weight: Any, where: jax.sharding.Sharding) -> bool:
    return isinstance(weight, jax.Array) and weight.is_fully_addressable == where.is_fully_addressable
