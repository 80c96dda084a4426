"""Live modules and `ExportedProgram`s. torch serializes the graph, so that it takes the same way in as a file."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from exjax._support.weights import owned
from exjax.frontends import torch_private
from exjax.frontends.common.nibbles import with_nibbles
from exjax.frontends.pt2.examples import has_hooks
from exjax.frontends.pt2.importer import import_program
from exjax.frontends.pt2.merged import guard_merged_inputs, identify_live
from exjax.frontends.pt2.serde import WITHOUT_VALUES
from exjax.frontends.pt2.serialize import serialize_program
from exjax.frontends.pt2.subclasses import open_int4_products, with_plain_tensors
from exjax.frontends.pt2.tracing import TRACE_FIRST, as_module, export
from exjax_ir.arrays import is_torch, to_dtype, to_numpy
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.program import Program


def from_torch(
    model: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> Program:
    """Import an `ExportedProgram`; or a module, a method of one or a function, exported on `args` and `kwargs`.

    Weights are copied.
    """
    if not is_torch(model, "export.ExportedProgram"):
        return export_and_import(as_module(model), args, kwargs, dynamic_shapes)[1]
    if len(args) or kwargs or dynamic_shapes:
        raise InputError("an ExportedProgram already has its example inputs and shapes; pass it alone")
    return _import(model, has_backwards=False)


def export_and_import(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> tuple[Any, Program]:
    """A module's `ExportedProgram`, and the program of that."""
    from exjax.frontends.pt2.keeping import keeping_gradients

    exported = None

    def convert() -> Program:
        nonlocal exported
        exported = export(module, args, kwargs, dynamic_shapes)
        return _import(exported, has_backwards=True)

    program = keeping_gradients(module, (args, kwargs), convert)
    return exported, program


def _import(model: Any, has_backwards: bool) -> Program:
    """A stored tensor's array is not copied."""
    from exjax.frontends.pt2.stored import StoredTensor

    model = with_plain_tensors(model)
    tensors = {name: tensor for name, tensor in (model.state_dict | model.constants).items() if is_torch(tensor)}
    for name, tensor in tensors.items():
        if tensor.is_meta or isinstance(tensor, torch_private.FakeTensor):
            raise InputError(f"{name!r} has no values: {WITHOUT_VALUES}")
    if any(sys.modules["torch"].func.debug_unwrap(tensor) is not tensor for tensor in tensors.values()):
        raise UnsupportedError(f"the export has made a constant of what depends on the inputs. {TRACE_FIRST}")
    stored = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, StoredTensor)}
    stand_ins = {id(tensor): _stand_in(tensor) for tensor in stored.values()}
    weights = _arrays({name: tensor for name, tensor in tensors.items() if name not in stored})
    weights |= {name: stand_ins[id(tensor)] for name, tensor in stored.items()}
    hooked = [name for name, tensor in tensors.items() if has_hooks(tensor)]
    program = import_program(serialize_program(model), weights, has_backwards, () if has_backwards else hooked)
    program = guard_merged_inputs(program, partial(identify_live, model))
    unread = {name: stored[name].array for name in program.weights if name in stored}
    written = {name: to_numpy(stored[name].read()) for name in program.written_buffers if name in stored}
    program = replace(program, weights={**program.weights, **unread, **written})
    program = with_nibbles(open_int4_products(program, tensors))
    copies = {name: owned(weight) for name, weight in program.weights.items() if weight is not unread.get(name)}
    return replace(program, weights={**program.weights, **copies})


def _arrays(tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Tied weights are told by their address, which only a tensor on the CPU keeps as a NumPy array."""
    arrays: dict[tuple[Any, ...], np.ndarray] = {}
    keys = {name: (t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for name, t in tensors.items()}
    for name, key in keys.items():
        if key not in arrays:
            arrays[key] = to_numpy(tensors[name])
    return {name: arrays[key] for name, key in keys.items()}


def _stand_in(tensor: Any) -> np.ndarray:
    """The importer looks only at where a weight lies. One that the model writes, which is small, must not overlap."""
    if tensor.numel() <= 2**16:
        return np.empty(tensor.shape, to_dtype(tensor.dtype))
    return np.broadcast_to(np.empty(1, to_dtype(tensor.dtype)), tensor.shape)
