"""Memory for packed weights. A new token reads them all, and a fifth faster from huge pages than from small ones."""

import math
import threading
import weakref

import numpy as np

from exjax_kernels.native.language.kernel import Shape

_ALIGNMENT = 64  # bytes; XLA copies an array that has less
# NumPy asks Linux for huge pages only for arrays of 4 MiB. So those of a middling size are cut from larger blocks.
_MIDDLING, _BLOCK = range(2**16, 2**23), 2**25


class _Arena:
    """A block lives for as long as any array in it. What is left of it is never touched, and takes no memory."""

    def __init__(self) -> None:
        self._lock, self._used = threading.Lock(), 0
        self._last: weakref.ref[np.ndarray] | None = None

    def take(self, size: int) -> np.ndarray:
        with self._lock:
            block = self._last() if self._last else None
            if block is None or self._used + size > _BLOCK:
                block = np.zeros(_BLOCK, np.uint8)
                self._last, self._used = weakref.ref(block), 0
            self._used += size
            return block[self._used - size : self._used]


_arena = _Arena()


def aligned_zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = _arena.take(size + _ALIGNMENT) if size in _MIDDLING else np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
