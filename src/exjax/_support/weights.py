"""Handing weights to a device, while holding them only once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from exjax._support.deferred import Deferred, Joined, Stacked, blocks
from exjax._support.mapped import file_of
from exjax._support.memory import require_memory
from exjax_ir.arrays import to_numpy

ALIGNMENT = 64  # bytes, at which XLA's CPU client adopts an array


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Room for a weight, aligned so that XLA's CPU client adopts it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    require_memory(size, f"a weight of the shape {shape}")
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def owned(weight: Any, dtype: Any = None) -> np.ndarray:
    """An aligned copy that outlives the weight's file."""
    copy = zeros(weight.shape, np.dtype(dtype or weight.dtype))
    _read(copy, weight, list(map(range, weight.shape)))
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
        return _in_shards(weight if isinstance(weight, Deferred) else to_numpy(weight), where)
    return jax.device_put(weight if isinstance(weight, jax.Array) else owned(weight), where)


def _in_shards(weight: Any, where: jax.sharding.NamedSharding) -> jax.Array:
    """A process reads only the shards of its own devices, and holds one at a time."""
    holders: dict[tuple[range, ...], list[jax.Device]] = defaultdict(list)
    for device, index in where.addressable_devices_indices_map(weight.shape).items():
        holders[tuple(range(size)[part] for size, part in zip(weight.shape, index or ()))].append(device)
    shards = []
    for spans, devices in holders.items():
        shard = zeros(tuple(map(len, spans)), weight.dtype)
        _read(shard, weight, spans)
        shards += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
        del shard
    return jax.make_array_from_single_device_arrays(weight.shape, where, shards)


def _read(shard: np.ndarray, weight: Any, spans: Sequence[range]) -> None:
    """Fills `shard` with that part of the weight, from the arrays that it is made of and a few rows at a time."""
    if isinstance(weight, Stacked):
        for row, index in enumerate(spans[0]):
            _read(shard[row, ...], weight.sources[index], spans[1:])
    elif isinstance(weight, Joined):
        axis, span, at = weight.axis, spans[weight.axis], 0
        for part in weight.sources:
            if own := range(max(span.start - at, 0), min(span.stop - at, part.shape[axis])):
                place = slice(at + own.start - span.start, at + own.stop - span.start)
                _read(shard[*[slice(None)] * axis, place], part, [*spans[:axis], own, *spans[axis + 1 :]])
            at += part.shape[axis]
    elif shard.shape == weight.shape:
        for start, block in blocks(weight):
            np.atleast_1d(shard)[start : start + len(block)] = block
    else:  # a row counts in full, since it is computed whole or its pages in the file are read
        first, columns = spans[0].start, [slice(span.start, span.stop) for span in spans[1:]]
        shape = len(shard), *weight.shape[1:]
        rows = Deferred(shape, weight.dtype, lambda start, stop: weight[first + start : first + stop], [weight])
        for start, block in blocks(rows):
            shard[start : start + len(block)] = block[:, *columns]


def _can_reshard(weight: Any, where: jax.sharding.Sharding) -> bool:
    return isinstance(weight, jax.Array) and weight.is_fully_addressable == where.is_fully_addressable
