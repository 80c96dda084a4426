"""Show a model's inputs, outputs, sizes, ops, delegates and kernels."""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import jax

from exjax._support.atomic import replacing
from exjax.backends import make_target
from exjax.cli import arrays, common
from exjax.frontends.files import methods
from exjax.lowering.target import Target
from exjax.runtime.calling.structure import output_names
from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import DELEGATE, Graph
from exjax_ir.program import InputKind, OutputKind, Program
from exjax_ir.traits import Trait


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    parser.add_argument("--graph", action="store_true", help="also print the lowered graph")
    parser.add_argument("--html", type=Path, metavar="PAGE", help="write the graph as a page")
    common.add_native_argument(parser)


def main(args: argparse.Namespace) -> None:
    from exjax.passes.pipeline import run_passes

    if names := methods(args.model):
        common.print_table("Methods", [[name] for name in names])
    program = common.load(args)
    _print_interface(program)
    counts = Counter(node.op for node in program.graph.walk() if node.op != DELEGATE)
    common.print_table(f"Ops ({counts.total()})", [(count, op) for op, count in counts.most_common()])
    target = make_target(None, jax.default_backend(), native=not args.no_native)
    try:
        program = run_passes(program, target)
    except UnsupportedError as error:
        print(f"It cannot be lowered: {error}")
    else:
        _print_lowering(program, target)
    if args.graph:
        print(program)
    if args.html:
        with replacing(args.html) as file:
            file.write(f'<!doctype html><meta charset="utf-8"><title>exjax</title>{program._repr_html_()}'.encode())


def _print_interface(program: Program) -> None:
    common.print_table("Inputs", zip(arrays.input_names(program), (v.type for v in program.user_inputs.values())))
    common.print_table("Outputs", zip(output_names(program), (getattr(v, "type", v) for v in program.user_outputs)))
    ranges, guards = program.constraints.ranges, program.constraints.guards
    if ranges or guards:
        rows = [
            [f"{name} from {low or 0} to {'any size' if high is None else high}"]
            for name, (low, high) in ranges.items()
        ]
        common.print_table("Dynamic sizes", [*rows, *([guard] for guard in guards)])
    if state := program.mutated(OutputKind.BUFFER_MUTATION):
        buffers = program.inputs(InputKind.BUFFER)
        common.print_table("State", [(name, buffers[name].type) for name in state])
    sizes = []
    for kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
        if weights := [program.weights[name] for name in program.inputs(kind)]:
            elements, megabytes = sum(w.size for w in weights), sum(w.nbytes for w in weights) / 1e6
            sizes.append((kind.value, f"{len(weights)} tensors", f"{elements:,} elements", f"{megabytes:,.2f} MB"))
    common.print_table("Weights", sizes)


def _print_lowering(program: Program, target: Target) -> None:
    common.print_table(f"Kernels for {target.platform}", _kernels(program.graph, target))
    delegates = [node for node in program.graph.nodes if node.op == DELEGATE]
    rows = [(node.name, f"{len(node.args['graph'].nodes)} nodes") for node in delegates]
    outside = [("between them", f"{count} nodes") for count in [len(program.graph.nodes) - len(delegates)] if count]
    common.print_table(f"Delegates: {len(delegates)}", rows + outside)


def _kernels(graph: Graph, target: Target) -> Iterator[tuple[str, str]]:
    for node in graph.nodes:
        if node.has(Trait.FUSED):
            yield node.name, f"{target.kernel(node)}: {', '.join(inner.op for inner in node.args['graph'].nodes)}"
            continue
        if node.op != DELEGATE:
            yield node.name, str(target.kernel(node))
        for inner in node.subgraphs:
            yield from _kernels(inner, target)
