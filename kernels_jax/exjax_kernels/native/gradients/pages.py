"""Huge pages for a training step, whose memory XLA takes fresh from the system every time."""

import math
import mmap

from exjax_kernels.native.language.addresses import call, libc
from exjax_kernels.native.language.control import when
from exjax_kernels.native.language.kernel import Shape
from exjax_kernels.native.language.values import Int, Pointer

_HUGE_PAGE = 2 << 20
_LEAST_BYTES = _HUGE_PAGE // 4
_MARGIN = 8  # huge pages on each side, where the results of XLA's own ops lie


def ask_for_huge_pages_around(result: Pointer, shape: Shape, item: Int) -> None:
    """A step keeps many results side by side in one allocation, each too small to fill a huge page by itself."""
    size = 4 * math.prod(shape)
    if size >= _LEAST_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with when(item.equals(0)):
            start = Int.emit(f"ptrtoint {result} to i64")
            first, stop = start // _HUGE_PAGE - _MARGIN, (start + size) // _HUGE_PAGE + _MARGIN + 1
            call(libc("madvise"), first * _HUGE_PAGE, (stop - first) * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
