"""Compiles and loads kernels on another thread, while Python writes the next."""

import functools
from concurrent.futures import Future

from exjax_kernels.native.language.kernel import Kernel
from exjax_kernels.native.runtime import jit, linking, threads
from exjax_kernels.workers import Workers

# Their object code, of about 5 KB each, is kept without being loaded, so that a new trace need not compile it again.
_RECENT_KERNELS = 512

_llvm = Workers(1)  # llvmlite lets one thread in at a time


@functools.lru_cache(maxsize=_RECENT_KERNELS)
def begin(kernel: Kernel) -> tuple[str, Future[linking.KernelCode]]:
    """The kernel's name, and its code."""
    plan = threads.plan(kernel)
    name, text = jit.source(kernel)

    def compile() -> linking.KernelCode:
        loaded = linking.find(name)
        return loaded.code if loaded else linking.KernelCode(name, jit.compile_text(text, kernel.cpu), plan)

    return name, _llvm.submit(compile)


def load(kernel: Kernel) -> tuple[str, Future[linking.Hold]]:
    """The kernel's name, and what keeps it loaded."""
    name, code = begin(kernel)

    def link() -> linking.Hold:
        linking.start(threads.object_code())
        return linking.load([code.result()])[0]

    return name, _llvm.submit(link)
