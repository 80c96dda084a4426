"""A program's weights, back in PyTorch."""

from typing import Any

from exjax._support.weights import owned
from exjax.runtime.pure_function import in_torch_order
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.program import SHARED_KINDS, Program, held_program


def to_state_dict(program: Any) -> dict[str, Any]:
    """Copies of the parameters and persistent buffers of a `Program` or its Flax module, for `load_state_dict`.

    A tied weight has all of its names.
    """
    try:
        import torch
    except ImportError as error:
        raise UnsupportedError("to_state_dict needs torch; without it, use exjax.save or program.weights") from error
    program = held_program(program)
    if not isinstance(program, Program):
        hint = "put trained arrays into a Program with program.with_weights"
        raise InputError(
            f"to_state_dict takes a Program or a module from to_flax, not {type(program).__name__}; {hint}"
        )
    tensors: dict[str, Any] = {}
    inputs = (
        (m, *pair)
        for m in (program, *program.methods.values())
        for pair in zip(m.graph_signature.input_specs, m.graph.inputs)
    )
    for method, spec, value in inputs:
        if spec.kind in SHARED_KINDS and spec.persistent and spec.name not in tensors:
            array = owned(in_torch_order(method.weights[spec.name], value))
            # torch cannot take a bfloat16 or a float8 from NumPy, but it can take their bits.
            bits = array if array.dtype.isbuiltin == 1 else array.view(f"i{array.itemsize}")
            tensor = torch.from_numpy(bits).view(getattr(torch, array.dtype.name))
            tensors.update(dict.fromkeys((spec.name, *spec.aliases), tensor))
    return tensors
