"""A program's weights, back in PyTorch."""

from typing import Any

from exjax._support.weights import owned
from exjax.runtime.pure import in_torch_order
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.program import InputKind, Program


def to_state_dict(program: Program) -> dict[str, Any]:
    """Copies of the parameters and persistent buffers, for `load_state_dict`. A tied weight has all of its names."""
    try:
        import torch
    except ImportError as error:
        raise UnsupportedError("to_state_dict needs torch; without it, use exjax.save or program.weights") from error
    if not isinstance(program, Program):
        hint = "put trained weights into one with program.with_weights or exjax.from_flax"
        raise InputError(f"to_state_dict takes a Program, not {type(program).__name__}; {hint}")
    tensors = {}
    for spec, value in zip(program.graph_signature.input_specs, program.graph.inputs):
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER) and spec.persistent:
            array = owned(in_torch_order(program.weights[spec.name], value))
            # torch cannot take a bfloat16 or a float8 from NumPy, but it can take their bits.
            bits = array if array.dtype.isbuiltin == 1 else array.view(f"i{array.itemsize}")
            tensor = torch.from_numpy(bits).view(getattr(torch, array.dtype.name))
            tensors.update(dict.fromkeys((spec.name, *spec.aliases), tensor))
    return tensors
