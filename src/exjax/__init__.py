"""Run programs exported from PyTorch on JAX."""

import importlib

from exjax import ir, kernels, testing
from exjax.diagnostics.comparison import compare
from exjax.flax import from_flax, to_flax
from exjax.frontends.files import load
from exjax.frontends.pt2.live import from_torch
from exjax.interop.stablehlo import to_stablehlo
from exjax.interop.state_dict import to_state_dict
from exjax.runtime.compiled import CompiledProgram, compile
from exjax.runtime.pure import to_jax
from exjax.runtime.quantizing import quantize
from exjax.saving.file import save
from exjax_ir.errors import (
    ExecutionError,
    ExjaxError,
    FormatError,
    InputError,
    PassError,
    RegistryError,
    SpecViolationError,
    UnsupportedError,
)
from exjax_ir.program import Program

__all__ = [
    "CompiledProgram",
    "ExecutionError",
    "ExjaxError",
    "FormatError",
    "InputError",
    "PassError",
    "Program",
    "RegistryError",
    "SpecViolationError",
    "UnsupportedError",
    "compare",
    "compile",
    "from_flax",
    "from_torch",
    "ir",
    "kernels",
    "load",
    "quantize",
    "save",
    "testing",
    "to_flax",
    "to_jax",
    "to_stablehlo",
    "to_state_dict",
]


def __getattr__(name: str) -> object:
    """`exjax.executorch` imports torch, so it is loaded only when it is asked for."""
    if name != "executorch":
        raise AttributeError(f"module 'exjax' has no attribute {name!r}")
    return importlib.import_module("exjax.executorch")
