"""Run programs exported from PyTorch on JAX."""

from exjax import ir, kernels
from exjax.frontends.files import load
from exjax.frontends.torch import from_torch
from exjax.runtime.compiled import CompiledProgram, compile
from exjax.runtime.pure import to_jax
from exjax_ir.errors import (
    ExecutionError,
    ExjaxError,
    FormatError,
    InputError,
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
    "Program",
    "RegistryError",
    "SpecViolationError",
    "UnsupportedError",
    "compile",
    "from_torch",
    "ir",
    "kernels",
    "load",
    "to_jax",
]
