"""A program's weights, back in PyTorch."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from exjax._support.weights import owned
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.program import Program, held_program, persistent_weights


def to_state_dict(program: Any) -> dict[str, Any]:
    """Copies of the parameters and persistent buffers of a `Program` or its Flax module, for `load_state_dict`.

    A tied weight has all of its names.
    """
    if find_spec("torch") is None:
        raise UnsupportedError("to_state_dict needs torch; without it, use exjax.save or program.weights")
    program = held_program(program)
    if not isinstance(program, Program):
        hint = "put trained arrays into a Program with program.with_weights"
        raise InputError(
            f"to_state_dict takes a Program or a module from to_flax, not {type(program).__name__}; {hint}"
        )
    tensors: dict[str, Any] = {}
    for spec, array in persistent_weights(program):
        tensors |= dict.fromkeys((spec.name, *spec.aliases), to_torch(array))
    return tensors


def to_torch(array: Any) -> Any:
    """A copy. torch cannot take a bfloat16 or a float8 from NumPy, but it can take their bits."""
    import torch

    copy = owned(np.asarray(array))
    bits = copy if copy.dtype.isbuiltin == 1 else copy.view(f"i{copy.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, copy.dtype.name))
