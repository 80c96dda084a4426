"""Measuring ranges and errors, by running copies of the program that return them in place of its results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from exjax._support.progress import progress
from exjax.lowering.target import Target
from exjax.passes.rewrite import with_graph
from exjax.quantization.errors import relative_error
from exjax.quantization.forms import Form, FormWriter
from exjax.quantization.parts import Compile, Sample, returning, run_in_parts
from exjax.quantization.sites import Kind, Site
from exjax.quantization.weights import Weights
from exjax_ir.graph import Node, Value
from exjax_ir.program import Program
from exjax_ir.quantization import Quantization
from exjax_ir.types import TensorType
from exjax_kernels.xla.quantized.probes import OCTAVES

_PAIR = TensorType(np.dtype(np.float32), (2,))
_HISTOGRAM = TensorType(np.dtype(np.float64), (len(OCTAVES), 3))
# A mean of few pixels or tokens is mostly chance, so each also counts this many without error.
_DOUBT = 16


class Errors(NamedTuple):
    """`by_vector` is the mean error of a token or a pixel; `by_value` also shows what huge values in one would hide."""

    by_vector: float
    by_value: float

    @property
    def worst(self) -> float:
        return max(self)


def measure_ranges(
    program: Program, sites: Iterable[Site], samples: Iterable[Sample], compile: Compile
) -> dict[Value, Quantization]:
    """For each activation, int8 that spans it on all samples; nothing for one that is not finite, or is always zero.

    Either is likely a mask, and the samples do not show the range of the second.
    """
    values = list(dict.fromkeys(value for site in sites for value in site.activations))
    probes = [Node(f"range of {value.name}", "exjax.extent", {"self": value}, [_PAIR]) for value in values]
    graph = replace(program.graph, nodes=(*program.graph.nodes, *probes))
    run = compile(returning(replace(program, methods={}), graph, [probe.output for probe in probes]))
    extents = np.zeros((len(values), 2))
    for sample in progress(samples, "Calibrating"):
        extents = np.maximum(extents, np.reshape(run(*sample), extents.shape))
    spans = extents.sum(1)
    is_known = (spans > 0) & (spans < np.finfo(np.float32).max)
    return {value: _spanning(*extent) for value, extent, known in zip(values, extents, is_known) if known}


def _spanning(below: float, above: float) -> Quantization:
    scale = float(max(np.float32((below + above) / 255), np.finfo(np.float32).tiny))
    return Quantization(np.dtype(np.int8), scale=scale, zero_point=round(below / scale) - 128)


class Trials(FormWriter):
    """Keeps the float program, and sets beside each site its other forms and their errors."""

    def __init__(
        self,
        program: Program,
        target: Target,
        weights: Weights,
        trials: Mapping[Site, Sequence[Form]],
        ranges: Mapping[Value, Quantization],
    ) -> None:
        super().__init__(program, target, weights, dict.fromkeys(trials, Form.FLOAT), ranges)
        self.trials = trials
        self.deviations: dict[tuple[Site, Form], Value] = {}
        self.histograms: dict[tuple[Site, Form], Value] = {}
        self.drift_sums: dict[Site, Value] = {}

    def visit(self, node: Node) -> tuple[Value, ...] | None:
        if (site := self.sites.get(node.name)) is None:
            return None
        expected = self.append(node).output
        axis = 1 if site.kind is Kind.CONVOLUTION else None if site.kind in (Kind.WEIGHTLESS, Kind.HOLDER) else -1
        for form in self.trials[site]:
            actual = self.in_form(site, node, form)[0]
            pair = {"actual": actual, "expected": expected}
            self.deviations[site, form] = self.add("exjax.deviation", _PAIR, **pair, axis=axis)
            if form is Form.STATIC and axis:
                type = _PAIR.with_shape((actual.tensor.shape[axis],))
                self.drift_sums[site] = self.add("exjax.drift", type, **pair, axis=axis)
            if site.result:  # which has a range of its own
                rounded = self.static(self._clamped(site, actual), self.ranges[site.result])
                pair = {"actual": rounded, "expected": self._clamped(site, expected)}
            self.histograms[site, form] = self.add("exjax.error_histogram", _HISTOGRAM, **pair)
        return node.outputs

    def _clamped(self, site: Site, value: Value) -> Value:
        for clamp in site.clamps:
            value = self.add(clamp.op, value.type, **{**clamp.args, "self": value})
        return value

    def measure(
        self, samples: Sequence[Sample], compile: Compile
    ) -> tuple[dict[Site, dict[Form, Errors]], dict[Site, np.ndarray]]:
        """Each site's error alone, on the float program's inputs to it; and each static layer's mean error by channel.

        Inputs have a mean, so the errors of rounded weights do not cancel. A bias can take that part back.
        """
        graph = self.copy(self.program.graph)
        probes = [*self.deviations.values(), *self.histograms.values(), *self.drift_sums.values()]
        program = returning(with_graph(self.program, graph, self.new_weights), graph, probes)
        found = run_in_parts(program, samples, compile, "Measuring errors")
        totals: dict[Value, Any] = {probes[place]: np.sum(arrays, 0) for place, arrays in found}

        def errors_of(site: Site, form: Form) -> Errors:
            total, count = totals[self.deviations[site, form]]
            return Errors(float(total / max(count, 1)), relative_error(totals[self.histograms[site, form]]))

        def drift_of(site: Site) -> np.ndarray:
            _, count = totals[self.deviations[site, Form.STATIC]]
            return np.nan_to_num(totals[self.drift_sums[site]], posinf=0, neginf=0) / (count + _DOUBT)

        errors = {site: {form: errors_of(site, form) for form in forms} for site, forms in self.trials.items()}
        return errors, {site: drift_of(site) for site in self.drift_sums}
