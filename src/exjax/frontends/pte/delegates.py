"""The backends whose blobs exjax can open."""

from collections.abc import Callable, Sequence

import numpy as np

from exjax.frontends.pte.jax_backend import import_jax
from exjax.frontends.pte.memory import Memory
from exjax.frontends.pte.xnnpack.nodes import import_xnnpack
from exjax_ir.errors import UnsupportedError

# Each gets the blob, and the slots of the call's inputs and then its outputs. It reads the first from `memory`, adds
# its nodes and weights to `memory.builder`, and writes the second.
_BACKENDS: dict[str, Callable[[Memory, np.ndarray, Sequence[int]], None]] = {
    "JaxBackend": import_jax,
    "XnnpackBackend": import_xnnpack,
}


def import_delegate(memory: Memory, backend: str, blob: np.ndarray, indices: Sequence[int]) -> None:
    if backend not in _BACKENDS:
        raise UnsupportedError(
            f"part of it is compiled for the backend {backend!r}, which exjax cannot run; "
            "lower the model again with XnnpackPartitioner, or with no partitioner"
        )
    _BACKENDS[backend](memory, blob, indices)
