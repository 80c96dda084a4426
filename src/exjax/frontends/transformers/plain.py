"""A model's plain forward, for any batch and length, with its masks and labels as optional arguments."""

import inspect
import itertools
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from exjax.frontends.pt2.live import export_and_import
from exjax.frontends.transformers.guards import range_around
from exjax.frontends.transformers.plain_calls import Calls, Loops, forward_module
from exjax.frontends.transformers.plain_inputs import SIZES, Arguments, examples
from exjax.frontends.transformers.plain_lengths import Comparison, without_special_cases
from exjax.frontends.transformers.plain_loops import LoopError, refusing_loops, scanning_loops
from exjax.frontends.transformers.rope import longest_with_fixed_frequencies
from exjax.lowering.target import Target
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite, with_graph
from exjax_ir.errors import UnsupportedError, warn
from exjax_ir.graph import Node, Value
from exjax_ir.program import SHARED_KINDS, Program, map_methods, with_methods

_USUAL_LENGTH = 512  # up to which a program is expected to take every length that the model has positions for
_LONG = 263  # an example of several chunks and a part of one, for a model that works in chunks
_CHECKED = 131  # at which scans are compared with the model's loops

rules = Rules()


class Way(NamedTuple):
    """How a model is exported: what is done with its loops, and the example's length."""

    loops: Loops | None
    length: int


_UNROLLED = Way(None, SIZES["length"])


def export_forward(model: Any) -> Program:
    """Each further set of arguments, such as that with labels, is an overload: a method of its own."""
    calls = Calls(model)
    (own, *others), model = calls.all(), calls.model
    (first, way), overloads = _for_most_lengths(model, own), []
    shared = {name: first.weights[name] for name in first.inputs(*SHARED_KINDS)}
    for other in others:
        names = [name for name, argument in other.items() if argument.fill is None and name != model.main_input_name]
        try:
            method = _export(model, other, way)
            weights = {name: shared.get(name, weight) for name, weight in method.weights.items()}
            overloads.append(replace(method, name=f"with_{'_and_'.join(names)}", weights=weights))
        except UnsupportedError as error:
            warn(f"the program will not take {' with '.join(names)}: {error.args[0].splitlines()[0]}")
    call = replace(first.call, overloads=tuple(overload.name for overload in overloads))
    program = with_methods(replace(first, call=call), overloads)
    return _without_unread_weights(program) if model.can_generate() else program


def _for_most_lengths(model: Any, call: Arguments) -> tuple[Program, Way]:
    """The first export that takes every length, and how it was made. If there is none, it warns."""
    if "input_ids" not in call:
        return _export(model, call, _UNROLLED), _UNROLLED
    program, way = None, Way(refusing_loops, SIZES["length"])
    try:
        program = _export(model, call, way)
    except UnsupportedError as error:
        if not isinstance(error.__cause__, LoopError):
            raise
    if program is None or _refused_length(program, way):
        longer = Way(scanning_loops, min(_LONG, longest_with_fixed_frequencies(model) or _LONG))
        with suppress(UnsupportedError):
            if not _refused_length(scanned := _export(model, call, longer), longer):
                return scanned, longer
    program = program or _export(model, call, _UNROLLED)
    if refused := _refused_length(program, _UNROLLED):
        warn(
            f"the code of {type(model).__name__} depends on the length, so its plain forward does not take {refused} "
            "tokens, and may refuse other lengths too. For a length that you need, give an example of it to "
            "exjax.from_torch(model, args, kwargs)"
        )
    return program, _UNROLLED


def _refused_length(program: Program, way: Way) -> int | None:
    """The first usual length that it does not take, from the short example's on."""
    size = dict(zip(program.call.arguments.keys, program.user_inputs.values()))["input_ids"].tensor.shape[-1]
    if not isinstance(size, int) and not size.name:
        return None
    positions = None if isinstance(size, int) else program.constraints.ranges[str(size.name)][1]
    expected = min(positions or _USUAL_LENGTH, _USUAL_LENGTH)
    least, most = range_around(program, size, way.length, max(expected, way.length), {})
    return SIZES["length"] if least > SIZES["length"] else most + 1 if most < expected else None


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


def _export(model: Any, call: Arguments, way: Way) -> Program:
    """The arguments go by position as far as the model's own do with none left out."""
    order = list(inspect.signature(model.forward).parameters)
    call, sizes = {name: call[name] for name in order if name in call}, {**SIZES, "length": way.length}
    dynamic = [
        {axis: torch.export.Dim.AUTO for axis, dim in enumerate(argument.dims) if isinstance(dim, str)}
        for argument in call.values()
    ]
    inputs = tuple(examples(model, call, sizes).values())
    exported, program = export_and_import(forward_module(model, call, way.loops), inputs, None, tuple(dynamic))
    comparison = Comparison(model, call, exported)
    if way.loops is scanning_loops and not comparison.is_right({"length": min(_CHECKED, way.length)}):
        raise UnsupportedError(f"the export of {type(model).__name__} with scans does not give the model's results")
    constraints = without_special_cases(program, inputs, comparison)
    program = rewrite(program, Target(), rules)
    positional = len(list(itertools.takewhile(call.__contains__, order)))
    defaults = {name: argument.fill for name, argument in call.items() if argument.fill is not None}
    spec = replace(program.call, positional=positional, defaults=defaults)
    return replace(program, call=spec, constraints=constraints)


@rules.on(op("aten.squeeze.default", self=Var("source")))
def _keep_the_batch(b: Rewriter, node: Node, source: Value) -> Value:
    """A loss squeezes its logits and labels, which would also drop a batch of one."""
    dims = tuple(dim for dim, size in enumerate(source.tensor.shape) if size == 1)
    return b.add("aten.squeeze.dims", node.output.type, self=source, dim=dims)
