"""A program as a Flax module, and back."""

from typing import Any

from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.program import Program
from exjax_kernels.registry import Registry


def to_flax(
    program: Program,
    *,
    rngs: Any = None,
    precision: str = "highest",
    registry: Registry | None = None,
    platform: str | None = None,
) -> Any:
    """An `nnx.Module` that is called as the model was, and holds its weights under PyTorch's module paths.

    Random ops draw from the "dropout" stream of `rngs`, by default `nnx.Rngs(0)`. The other options are `to_jax`'s.
    """
    return _module_class()(program, rngs, precision=precision, registry=registry, platform=platform)


def from_flax(layer: Any) -> Program:
    """The program that `to_flax` made `layer` from, with copies of the weights that the layer holds now."""
    if not isinstance(layer, _module_class()):
        raise InputError(f"from_flax takes a module that to_flax made, not {type(layer).__name__}")
    return layer._imported.current_program(layer)


def _module_class() -> Any:
    try:
        from exjax.interop.flax_modules import ImportedModule
    except ImportError as error:
        raise UnsupportedError(f"this needs Flax: pip install 'exjax[flax]' ({error})") from error
    return ImportedModule
