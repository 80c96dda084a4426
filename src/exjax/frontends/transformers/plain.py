"""A model's plain forward, for any batch and length, with its masks and labels as optional arguments."""

import inspect
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from exjax.frontends.pt2.live import from_torch
from exjax.frontends.transformers.plain_calls import Calls, forward_module
from exjax.frontends.transformers.plain_inputs import Arguments, examples
from exjax_ir.errors import UnsupportedError, warn
from exjax_ir.program import SHARED_KINDS, Program, with_methods


def export_forward(model: Any) -> Program:
    """Each further set of arguments, such as that with labels, is an overload: a method of its own."""
    own, *others = Calls(model).all()
    first, overloads = _export(model, own, {}), []
    shared = {name: first.weights[name] for name in first.inputs(*SHARED_KINDS)}
    for call in others:
        names = [name for name, argument in call.items() if argument.fill is None and name != model.main_input_name]
        try:
            overloads.append(replace(_export(model, call, shared), name=f"with_{'_and_'.join(names)}"))
        except UnsupportedError as error:
            warn(f"the program will not take {' with '.join(names)}: {error.args[0].splitlines()[0]}")
    return with_methods(replace(first, call=replace(first.call, overloads=tuple(m.name for m in overloads))), overloads)


def _export(model: Any, call: Arguments, shared: Mapping[str, Any]) -> Program:
    """The arguments go by position as far as the model's own do with none left out."""
    order = list(inspect.signature(model.forward).parameters)
    call = {name: call[name] for name in order if name in call}
    dynamic = [
        {axis: torch.export.Dim.AUTO for axis, dim in enumerate(argument.dims) if isinstance(dim, str)}
        for argument in call.values()
    ]
    program = from_torch(forward_module(model, call), tuple(examples(model, call).values()), None, tuple(dynamic))
    positional = len(list(itertools.takewhile(call.__contains__, order)))
    defaults = {name: argument.fill for name, argument in call.items() if argument.fill is not None}
    weights = {name: shared.get(name, weight) for name, weight in program.weights.items()}
    return replace(program, call=replace(program.call, positional=positional, defaults=defaults), weights=weights)
