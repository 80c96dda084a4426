"""Branches and loops. What a body writes becomes one more of its results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from exjax.frontends.common.builder import ImportBuilder
from exjax.frontends.common.functionalize import Functionalizer, Result
from exjax.frontends.common.variables import Variable, variables_in
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import Graph


@dataclass(frozen=True)
class Body:
    """A nested graph whose nodes have been imported."""

    builder: ImportBuilder
    inputs: Sequence[Variable]
    outputs: Sequence[Any]

    @property
    def written(self) -> set[int]:
        return {index for index, variable in enumerate(self.inputs) if variable.is_written or variable.doubt}

    def graph(self, also: Sequence[int] = (), order: Sequence[int] = ()) -> Graph:
        """It also gives the last values of the inputs `also`, and may take its inputs in another `order`."""
        outputs = [*self.outputs, *(self.inputs[index] for index in also)]
        graph = self.builder.get_graph(list(map(self.builder.tensors.read, outputs)))
        return replace(graph, inputs=tuple(graph.inputs[index] for index in order)) if order else graph


def call_with_bodies(
    tensors: Functionalizer, op: str, args: Mapping[str, Any], results: Sequence[Result], name: str
) -> list[Variable]:
    args = {key: argument for key, argument in args.items() if key != "mutated_arg_indices"}
    bodies = {key: body for key, body in args.items() if isinstance(body, Body)}
    written = sorted(set().union(*(body.written for body in bodies.values())))
    graphs = {key: body.graph(written) for key, body in bodies.items()}
    operands: tuple[Variable, ...] = ()
    if written and op == "higher_order.cond":
        operands = args["operands"]
    elif written and op == "higher_order.while_loop" and not bodies["cond_fn"].written:
        operands, count = (*args["carried_inputs"], *args["additional_inputs"]), len(args["carried_inputs"])
        if written[0] < count:
            raise UnsupportedError("a loop body writes to a tensor that it carries; return the new value instead")
        order = [*range(count), *written, *(index for index in range(count, len(operands)) if index not in written)]
        moved, count = tuple(operands[index] for index in order), count + len(written)
        args |= {"carried_inputs": moved[:count], "additional_inputs": moved[count:]}
        graphs = {"cond_fn": bodies["cond_fn"].graph((), order), "body_fn": bodies["body_fn"].graph(written, order)}
    elif written:
        raise UnsupportedError("only a branch of cond or the body of while_loop may write to an input; clone it first")
    targets = [operands[index] for index in written]
    roots = [variable.root for variable in variables_in(operands)]
    if any(roots.count(target.root) > 1 for target in targets):
        raise UnsupportedError("a body writes to an input that shares memory with another; clone one of them")
    variables = tensors.call(op, {**args, **graphs}, [*results, *((v.value.type, None) for v in targets)], name)
    for target, new in zip(targets, variables[len(results) :]):
        tensors.write(target, new.value)
    return variables[: len(results)]
