"""From a kernel to object code."""

import ctypes
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import llvmlite.binding as llvm

from exjax_kernels.native.cpu import Cpu
from exjax_kernels.native.emitter import Module
from exjax_kernels.native.kernel import Kernel, dtype_of
from exjax_kernels.native.language import Int, Pointer
from exjax_kernels.native.linking import link

PLAN_WORDS = 8


@dataclass(frozen=True)
class ObjectCode:
    """An object file that needs no other. It defines:

    - `void <name>(float **buffers, int64_t item, float *scratch)`: the buffers are the operands, then the results.
    - `<name>_handler`, for XLA. It passes its argument and `<name>_plan` to the function in the plan's first word.
    """

    name: str
    data: bytes


def source(kernel: Kernel) -> tuple[str, str]:
    """The kernel's name, which is a hash, and its text for LLVM."""
    code, count = Module(kernel.cpu), len(kernel.operands)
    with code.function("NAME", "ptr", "i64", "ptr noalias") as (table, item, scratch):
        shapes = [*kernel.operands, *kernel.results]
        slots = [code.assign(f"getelementptr ptr, ptr {table}, i64 {i}") for i in range(len(shapes))]
        buffers = [Pointer.emit(f"load ptr, ptr {slot}").view(dtype_of(shape)) for slot, shape in zip(slots, shapes)]
        kernel.emit(Int(item), buffers[:count], buffers[count:], Pointer(scratch))
    code.declarations["plan"] = f"@NAME_plan = dso_local global [{PLAN_WORDS} x i64] zeroinitializer"
    with code.function("NAME_handler", "ptr", result="ptr") as (frame,):
        dispatch = code.assign("load ptr, ptr @NAME_plan")
        code.do("ret ptr " + code.assign(f"tail call ptr {dispatch}(ptr {frame}, ptr @NAME_plan)"))
    text = str(code)
    identity = repr((text, kernel.cpu, kernel.operands, kernel.results, kernel.items, kernel.threads, kernel.scratch))
    name = f"exjax_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    return name, text.replace("@NAME", f"@{name}")


def compile_kernel(kernel: Kernel) -> ObjectCode:
    """For the kernel's processor, which need not be this one."""
    name, text = source(kernel)
    return ObjectCode(name, compile_text(text, kernel.cpu))


def compile_text(text: str, cpu: Cpu) -> bytes:
    """Kernels are written as they should run, so only LLVM's code generator sees them, and none of its optimizer."""
    with _parse(text) as parsed:
        return _machine(cpu.triple, cpu.baseline, cpu.features).emit_object(parsed)


def assembly(kernel: Kernel) -> str:
    with _parse(source(kernel)[1]) as parsed:
        return _machine(kernel.cpu.triple, kernel.cpu.baseline, kernel.cpu.features).emit_assembly(parsed)


@functools.cache
def load(kernel: Kernel) -> int:
    """The address of the function for one item."""
    code = compile_kernel(kernel)
    return link(code.data, [code.name])[0]


def run(kernel: Kernel, buffers: Sequence[int], scratch: int = 0) -> None:
    """Runs every item on this thread, without XLA. `buffers` has the addresses of the operands, then the results."""
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(load(kernel))
    table = (ctypes.c_void_p * (len(kernel.operands) + len(kernel.results)))(*buffers)
    if kernel.scratch:
        ctypes.c_float.from_address(scratch).value = float("nan")
    for item in range(kernel.items):
        work(table, item, scratch)


def _parse(text: str) -> llvm.ModuleRef:
    parsed = llvm.parse_assembly(text)
    parsed.verify()
    return parsed


@functools.cache
def _machine(triple: str, name: str, features: str) -> llvm.TargetMachine:
    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(name, features, opt=2, reloc="pic", codemodel="small")
