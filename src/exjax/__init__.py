"""Run programs exported from PyTorch on JAX."""

import importlib
from typing import TYPE_CHECKING

from exjax_ir.errors import ExecutionError as ExecutionError
from exjax_ir.errors import ExjaxError as ExjaxError
from exjax_ir.errors import FormatError as FormatError
from exjax_ir.errors import InputError as InputError
from exjax_ir.errors import PassError as PassError
from exjax_ir.errors import RegistryError as RegistryError
from exjax_ir.errors import SpecViolationError as SpecViolationError
from exjax_ir.errors import UnsupportedError as UnsupportedError

if TYPE_CHECKING:
    from exjax import ir as ir
    from exjax import kernels as kernels
    from exjax import testing as testing
    from exjax.diagnostics.comparison import compare as compare
    from exjax.flax import from_flax as from_flax
    from exjax.flax import to_flax as to_flax
    from exjax.frontends.files import load as load
    from exjax.frontends.pt2.live import from_torch as from_torch
    from exjax.frontends.transformers.loading import from_transformers as from_transformers
    from exjax.generation.generator import Generator as Generator
    from exjax.interop.stablehlo import to_stablehlo as to_stablehlo
    from exjax.interop.state_dict import to_state_dict as to_state_dict
    from exjax.quantizing import quantize as quantize
    from exjax.runtime.compiled import CompiledProgram as CompiledProgram
    from exjax.runtime.compiled import compile as compile
    from exjax.runtime.pure import to_jax as to_jax
    from exjax.saving.file import save as save
    from exjax_ir.program import Program as Program

# A name's module is imported when the name is first used.
_HOMES = {
    "CompiledProgram": "exjax.runtime.compiled",
    "Generator": "exjax.generation.generator",
    "Program": "exjax_ir.program",
    "compare": "exjax.diagnostics.comparison",
    "compile": "exjax.runtime.compiled",
    "from_flax": "exjax.flax",
    "from_torch": "exjax.frontends.pt2.live",
    "from_transformers": "exjax.frontends.transformers.loading",
    "load": "exjax.frontends.files",
    "quantize": "exjax.quantizing",
    "save": "exjax.saving.file",
    "to_flax": "exjax.flax",
    "to_jax": "exjax.runtime.pure",
    "to_stablehlo": "exjax.interop.stablehlo",
    "to_state_dict": "exjax.interop.state_dict",
}
_MODULES = ("ir", "kernels", "testing")
_ERRORS = [name for name in dir() if name.endswith("Error")]
__all__ = sorted([*_HOMES, *_MODULES, *_ERRORS])


def __getattr__(name: str) -> object:
    if name in (*_MODULES, "executorch", "flax"):
        return importlib.import_module(f"exjax.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'exjax' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(_HOMES[name]), name))


def __dir__() -> list[str]:
    return __all__
