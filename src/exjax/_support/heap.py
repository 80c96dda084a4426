"""The C library's heap, from which XLA takes its arrays on a CPU."""

import ctypes
import sys


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB for the process, unless it is asked to give them to the system."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
