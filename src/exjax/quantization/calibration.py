"""Measuring ranges and errors, by running copies of the program that return them in place of its results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from exjax._support.progress import progress
from exjax.lowering.target import Target
from exjax.passes.fuse.quantized import Grid
from exjax.passes.rewrite import with_graph
from exjax.quantization.forms import Form, FormWriter
from exjax.quantization.sites import Kind, Site
from exjax.quantization.weights import Weights
from exjax_ir.graph import Graph, Node, Value
from exjax_ir.program import CallSpec, OutputKind, OutputSpec, Program
from exjax_ir.types import TensorType

# Compiles a program into a function of its flat inputs, which carries its state from call to call.
Compile = Callable[[Program], Callable[..., Any]]
Sample = Sequence[Any]
_PAIR = TensorType(np.dtype(np.float32), (2,))
# A mean of few pixels or tokens is mostly chance, so each also counts this many without error.
_DOUBT = 16


def measure_grids(
    program: Program, sites: Iterable[Site], samples: Iterable[Sample], compile: Compile
) -> dict[Value, Grid]:
    """A grid that spans each activation on all samples; none for one that is not finite, such as a mask."""
    values = list(dict.fromkeys(value for site in sites for value in site.activations))
    probes = [Node(f"range of {value.name}", "exjax.extent", {"self": value}, [_PAIR]) for value in values]
    graph = replace(program.graph, nodes=(*program.graph.nodes, *probes))
    run = compile(_returning(program, graph, [probe.output for probe in probes]))
    extents = np.zeros((len(values), 2))
    for sample in samples:
        extents = np.maximum(extents, np.reshape(run(*sample), extents.shape))
    return {value: _grid(*extent) for value, extent in zip(values, extents) if extent.sum() < np.finfo(np.float32).max}


def _grid(below: float, above: float) -> Grid:
    scale = float(max(np.float32((below + above) / 255), np.finfo(np.float32).tiny)) if below + above else 1.0
    return Grid(scale, round(below / scale) - 128, -128, 127, np.dtype(np.int8))


class _Trials(FormWriter):
    """Keeps the float program, and sets beside each site its other forms and their errors."""

    def __init__(
        self,
        program: Program,
        target: Target,
        weights: Weights,
        trials: Mapping[Site, Sequence[Form]],
        grids: Mapping[Value, Grid],
    ) -> None:
        super().__init__(program, target, weights, dict.fromkeys(trials, Form.FLOAT), grids)
        self.trials = trials
        self.errors: dict[tuple[Site, Form], Value] = {}
        self.drift_sums: dict[Site, Value] = {}

    def visit(self, node: Node) -> tuple[Value, ...] | None:
        if (site := self.sites.get(node.name)) is None:
            return None
        expected = self.append(node).output
        axis = 1 if site.kind is Kind.CONVOLUTION else None if site.kind in (Kind.WEIGHTLESS, Kind.HOLDER) else -1
        for form in self.trials[site]:
            actual = self.in_form(site, node, form)[0]
            self.errors[site, form] = self.add("exjax.deviation", _PAIR, actual=actual, expected=expected, axis=axis)
            if form is Form.STATIC and axis:
                type = _PAIR.with_shape((actual.tensor.shape[axis],))
                self.drift_sums[site] = self.add("exjax.drift", type, actual=actual, expected=expected, axis=axis)
        return node.outputs


def measure_errors(
    program: Program,
    target: Target,
    weights: Weights,
    trials: Mapping[Site, Sequence[Form]],
    grids: Mapping[Value, Grid],
    samples: Sequence[Sample],
    compile: Compile,
) -> tuple[dict[tuple[Site, Form], float], dict[Site, np.ndarray]]:
    """The error of each site alone, on the float program's inputs to it; and each static layer's mean error by channel.

    Inputs have a mean, so the errors of rounded weights do not cancel. A bias can take that part back.
    """
    writer = _Trials(program, target, weights, trials, grids)
    graph = writer.copy(program.graph)
    probes = [*writer.errors.values(), *writer.drift_sums.values()]
    run = compile(_returning(with_graph(program, graph, writer.new_weights), graph, probes))
    totals: dict[Value, Any] = dict.fromkeys(probes, 0.0)
    for sample in progress(samples, "Measuring errors"):
        totals = {probe: totals[probe] + np.asarray(x) for probe, x in zip(probes, jax.tree.leaves(run(*sample)))}
    errors = {trial: float(totals[probe][0] / max(totals[probe][1], 1)) for trial, probe in writer.errors.items()}
    counts = {site: totals[writer.errors[site, Form.STATIC]][1] + _DOUBT for site in writer.drift_sums}
    return errors, {
        site: np.nan_to_num(totals[probe], posinf=0, neginf=0) / counts[site]
        for site, probe in writer.drift_sums.items()
    }


def _returning(program: Program, graph: Graph, values: Sequence[Value]) -> Program:
    """A program on `graph` that takes flat inputs, updates its buffers as before, and returns `values`."""
    pairs = zip(program.graph_signature.output_specs, graph.outputs)
    outputs = [(spec, value) for spec, value in pairs if spec.kind is OutputKind.BUFFER_MUTATION]
    outputs += [(OutputSpec(OutputKind.USER_OUTPUT), value) for value in values]
    return replace(
        program,
        graph=replace(graph, outputs=tuple(value for _, value in outputs)),
        graph_signature=replace(program.graph_signature, output_specs=tuple(spec for spec, _ in outputs)),
        call=CallSpec.flat(list(program.user_inputs), len(values)),
    )
