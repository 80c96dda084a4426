"""A model's plain forward, for any batch and length, with its masks and labels as optional arguments."""

import inspect
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from exjax.frontends.pt2.live import from_torch
from exjax.frontends.transformers.guards import range_around
from exjax.frontends.transformers.plain_calls import Calls, forward_module
from exjax.frontends.transformers.plain_inputs import SIZES, Arguments, examples
from exjax.lowering.target import Target
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite, with_graph
from exjax_ir.errors import UnsupportedError, warn
from exjax_ir.graph import Node, Value
from exjax_ir.program import SHARED_KINDS, Program, ShapeConstraints, map_methods, with_methods

_USUAL_LENGTH = 512  # up to which a program is expected to take every length that the model has positions for

rules = Rules()


def export_forward(model: Any) -> Program:
    """Each further set of arguments, such as that with labels, is an overload: a method of its own."""
    calls = Calls(model)
    (own, *others), model = calls.all(), calls.model
    first, overloads = _export(model, own, {}), []
    _warn_of_lengths(type(model).__name__, first, own)
    shared = {name: first.weights[name] for name in first.inputs(*SHARED_KINDS)}
    for other in others:
        names = [name for name, argument in other.items() if argument.fill is None and name != model.main_input_name]
        try:
            overloads.append(replace(_export(model, other, shared), name=f"with_{'_and_'.join(names)}"))
        except UnsupportedError as error:
            warn(f"the program will not take {' with '.join(names)}: {error.args[0].splitlines()[0]}")
    call = replace(first.call, overloads=tuple(overload.name for overload in overloads))
    program = with_methods(replace(first, call=call), overloads)
    return _without_unread_weights(program) if model.can_generate() else program


def _warn_of_lengths(model_name: str, program: Program, call: Arguments) -> None:
    """A loop over tokens or chunks, as in a recurrent layer, is exported with the turns that the example took."""
    if "input_ids" not in call:
        return
    size = dict(zip(program.call.arguments.keys, program.user_inputs.values()))["input_ids"].tensor.shape[-1]
    if isinstance(size, int) or size.name:
        positions = None if isinstance(size, int) else program.constraints.ranges[str(size.name)][1]
        expected = min(positions or _USUAL_LENGTH, _USUAL_LENGTH)
        if (most := range_around(program, size, SIZES["length"], expected, {})[1]) < expected:
            warn(
                f"the code of {model_name} depends on the length, so its plain forward does not take {most + 1} "
                "tokens, and may refuse other lengths too. For a length that you need, give an example of it to "
                "exjax.from_torch(model, args, kwargs)"
            )


def _without_unread_weights(program: Program) -> Program:
    """A generator lacks them, such as those for images, and must take all that this program has trained."""
    methods = [(method, method.graph.users()) for method in (program, *program.methods.values())]
    read = {name for method, users in methods for name, value in method.weight_inputs.items() if users[value]}

    def without_unread(method: Program) -> Program:
        unread = {value for name, value in method.weight_inputs.items() if name not in read}
        return with_graph(
            method, replace(method.graph, inputs=tuple(v for v in method.graph.inputs if v not in unread))
        )

    return map_methods(without_unread, program)


def _export(model: Any, call: Arguments, shared: Mapping[str, Any]) -> Program:
    """The arguments go by position as far as the model's own do with none left out."""
    order = list(inspect.signature(model.forward).parameters)
    call = {name: call[name] for name in order if name in call}
    dynamic = [
        {axis: torch.export.Dim.AUTO for axis, dim in enumerate(argument.dims) if isinstance(dim, str)}
        for argument in call.values()
    ]
    program = from_torch(forward_module(model, call), tuple(examples(model, call).values()), None, tuple(dynamic))
    program = rewrite(program, Target(), rules)
    positional = len(list(itertools.takewhile(call.__contains__, order)))
    defaults = {name: argument.fill for name, argument in call.items() if argument.fill is not None}
    weights = {name: shared.get(name, weight) for name, weight in program.weights.items()}
    spec = replace(program.call, positional=positional, defaults=defaults)
    return replace(program, call=spec, weights=weights, constraints=_with_short_shifts(program.constraints))


@rules.on(op("aten.squeeze.default", self=Var("source")))
def _keep_the_batch(b: Rewriter, node: Node, source: Value) -> Value:
    """A loss squeezes its logits and labels, which would also drop a batch of one."""
    dims = tuple(dim for dim, size in enumerate(source.tensor.shape) if size == 1)
    return b.add("aten.squeeze.dims", node.output.type, self=source, dim=dims)


def _with_short_shifts(constraints: ShapeConstraints) -> ShapeConstraints:
    """torch traces as if no size were 1, though its graphs serve that too. So shifted labels would need 3 tokens."""
    assumed = {
        f"({name} - 1) {condition}": name for name in constraints.ranges for condition in ("!= 1", ">= 2", "> 1")
    }
    shifted = {assumed.get(str(guard)) for guard in constraints.guards}
    ranges = {
        name: (2 if name in shifted and low == 3 else low, high) for name, (low, high) in constraints.ranges.items()
    }
    return ShapeConstraints(ranges, tuple(guard for guard in constraints.guards if str(guard) not in assumed))
