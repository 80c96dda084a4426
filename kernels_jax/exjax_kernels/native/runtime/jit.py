"""From a kernel to object code."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator

import llvmlite.binding as llvm

from exjax_kernels.native.language.emitter import Module
from exjax_kernels.native.language.kernel import Kernel, dtype_of
from exjax_kernels.native.language.scratch import Scratch
from exjax_kernels.native.language.values import Int, Pointer
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.table import NAME_BYTES


def source(kernel: Kernel) -> tuple[str, str]:
    """The kernel's name, which is a hash, and its text for LLVM.

    It defines `void <name>(float **buffers, int64_t item, float *scratch)`. The buffers are the operands, then the
    results.
    """
    code, count = Module(kernel.cpu), len(kernel.operands)
    with code.function("NAME", "ptr", "i64", "ptr noalias") as (table, item, scratch):
        shapes = [*kernel.operands, *kernel.results]
        slots = [code.assign(f"getelementptr ptr, ptr {table}, i64 {i}") for i in range(len(shapes))]
        buffers = [Pointer.emit(f"load ptr, ptr {slot}").view(dtype_of(shape)) for slot, shape in zip(slots, shapes)]
        kernel.emit(Int(item), buffers[:count], buffers[count:], Scratch(kernel.scratch, Pointer(scratch)))
    text = str(code)
    identity = repr((text, kernel.cpu, kernel.operands, kernel.results, kernel.items, kernel.threads, kernel.scratch))
    name = f"exjax_{hashlib.sha256(identity.encode()).hexdigest()}"[:NAME_BYTES]
    return name, text.replace("@NAME", f"@{name}")


def compile_text(text: str, cpu: Cpu) -> bytes:
    """Kernels are written as they should run, so only LLVM's code generator sees them, and none of its optimizer."""
    with _parse(text) as parsed:
        return _machine(cpu.triple, cpu.baseline, cpu.features).emit_object(parsed)


@contextlib.contextmanager
def _parse(text: str) -> Iterator[llvm.ModuleRef]:
    """In a context of its own: the global one would keep every type and constant for good."""
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
        parsed.verify()
        yield parsed


@functools.cache
def _machine(triple: str, name: str, features: str) -> llvm.TargetMachine:
    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(name, features, opt=2, reloc="pic", codemodel="small")
