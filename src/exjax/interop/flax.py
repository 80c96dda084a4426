"""A program as a Flax module, and back."""

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

from exjax.frontends.pt2.live import from_torch
from exjax.frontends.pt2.modes import record_modes
from exjax.runtime.pure_options import Remat, as_it_runs, pure_target
from exjax.runtime.sharding.rules import Rules
from exjax_ir.arrays import is_torch
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.program import Program, held_program
from exjax_kernels.registry import Registry


def to_flax(
    program: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    rngs: Any = None,
    precision: str = "highest",
    registry: Registry | None = None,
    platform: str | None = None,
    native: bool = True,
    dtype: Any = None,
    remat: Remat = False,
    scan: bool = False,
    forward_derivative: bool = False,
    mesh: Any = None,
    rules: Rules | None = None,
) -> Any:
    """An `nnx.Module` that is called as the model was, and holds its weights under PyTorch's module paths.

    It takes a `Program`, or what `from_torch` does. A torch module is recorded in both modes, for `train()` and
    `eval()`. Random ops draw from the "dropout" stream of `rngs`, by default `nnx.Rngs(0)`. The other options are
    `to_jax`'s.
    """
    module_class, is_training = flax_classes().ImportedModule, None
    if is_torch(program, "nn.Module"):
        program, is_training = record_modes(program, args, kwargs, dynamic_shapes)
    elif is_torch(program, "export.ExportedProgram"):
        program = from_torch(program, args, kwargs, dynamic_shapes)
    elif not isinstance(program, Program):
        raise InputError(f"to_flax takes a Program, or a torch module and its inputs, not {type(program).__name__}")
    elif len(args) or kwargs or dynamic_shapes:
        raise InputError("a Program already has its inputs' shapes; give example inputs only with a torch module")
    target = pure_target(
        program, precision, registry, platform, True, native, dtype, remat, forward_derivative, mesh, rules
    )
    runnable, target = as_it_runs(program, target, scan)
    return module_class(program, runnable, target, rngs, is_training)


def from_flax(layer: Any) -> Program:
    """The program that `to_flax` made `layer` from, with copies of the weights that the layer holds now.

    If it has both modes, it evaluates, and its method "train" trains.
    """
    if not isinstance(layer, flax_classes().ImportedModule):
        raise InputError(f"from_flax takes a module that to_flax made, not {type(layer).__name__}")
    return held_program(layer)


def flax_classes() -> Any:
    if importlib.util.find_spec("flax") is None:
        raise UnsupportedError("this needs Flax: pip install 'exjax[flax]'")
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError) as error:
        flax, jax = map(importlib.metadata.version, ["flax", "jax"])
        raise UnsupportedError(
            f"Flax {flax} is installed, but does not import beside JAX {jax}: {error}. "
            "For a pair that works: pip install 'flax>=0.12.8' 'jax<0.12.2'"
        ) from error
    return importlib.import_module("exjax.interop.flax_modules")
