"""Choosing each site's form under a scheme."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.fuse.batch_norm import fold_batch_norm
from exjax.passes.fuse.quantized import Grid
from exjax.passes.layers import as_layer
from exjax.passes.pipeline import CANONICAL, check_supported, run_passes
from exjax.quantization.calibration import Compile, Sample, measure_errors, measure_grids
from exjax.quantization.forms import Form, FormWriter
from exjax.quantization.report import LayerReport, Report
from exjax.quantization.sites import Kind, Site, connected, find_sites, weight_origins
from exjax.quantization.weights import Store, Weights
from exjax_ir.graph import Value
from exjax_ir.program import Program, with_methods

SCHEMES = (Form.STATIC, Form.DYNAMIC, Form.WEIGHTS, Form.INT4)
# Rounding that suits a layer costs it 1 to 3%. Outliers in its input cost it far more.
TOLERANCE = 0.05
# Ranges come from every sample, errors from the first few.
_ERROR_SAMPLES = 16
_VOCABULARY = 8192  # rows, from which a table is taken for one
# Weights need no kernels, so a program with custom ops can be quantized without its registry.
_PREPARE = (*(step for step in CANONICAL if step is not check_supported), fold_batch_norm, remove_dead_code)


def apply_scheme(
    program: Program, target: Target, scheme: Form, skip: Collection[str], samples: Iterator[Sample], compile: Compile
) -> tuple[Program, Report]:
    """The samples are calls of the program's own method. The others take forms that need none."""
    methods = [_Method(program.method(name), target, scheme, skip) for name in (program.name, *program.methods)]
    in_bytes = _sensitive(methods) if scheme is Form.INT4 else set()
    store, written, rows = Store(), list[Program](), list[LayerReport]()
    for method in methods:
        quantized, report = method.quantized(in_bytes, store, iter(()) if written else samples, compile)
        known = {row.name for row in rows}
        rows += [row for row in report if row.name not in known]
        written.append(quantized)
    return with_methods(written[0], written[1:]), Report(rows)


class _Method:
    def __init__(self, program: Program, target: Target, scheme: Form, skip: Collection[str]) -> None:
        self.program, self.target, self.scheme = run_passes(program, target, _PREPARE), target, scheme
        self.origins = weight_origins(self.program, target)
        sites = find_sites(self.program, self.origins, skip)
        self.sites = [site for site in sites if site.weights or scheme is Form.STATIC]

    def weight_name(self, site: Site) -> str | None:
        return self.origins[site.weights[0]].name if site.weights else None

    def quantized(
        self, in_bytes: Collection[str | None], store: Store, samples: Iterator[Sample], compile: Compile
    ) -> tuple[Program, list[LayerReport]]:
        program, target, sites = self.program, self.target, self.sites
        biases = [layer.bias for site in sites if (layer := as_layer(site.node)) and layer.bias in self.origins]
        wanted = [*(weight for site in sites for weight in site.weights), *filter(None, biases)]
        weights = Weights(program, target, self.origins, wanted, store)

        first, grids = list(itertools.islice(samples, _ERROR_SAMPLES)), {}
        if self.scheme is Form.STATIC and first:
            grids = measure_grids(program, sites, itertools.chain(first, samples), compile)
        schemes = {site: Form.WEIGHTS if self.weight_name(site) in in_bytes else self.scheme for site in sites}
        choices = {site: _choices(site, scheme, grids) for site, scheme in schemes.items()}
        trials = {site: [form for form in forms if form is not Form.FLOAT] for site, forms in choices.items()}
        errors, drifts = (
            measure_errors(program, target, weights, trials, grids, first, compile) if first and sites else ({}, {})
        )

        forms = {site: _best(site, choices[site], errors) for site in sites}
        kept = set(connected(program, [site for site in sites if forms[site] is Form.STATIC]))
        forms = {site: form for site, form in forms.items() if site.weights or site in kept}
        rows = [
            LayerReport(self._name(site), site.node.op.split(".")[1], form.value, errors.get((site, form)))
            for site, form in forms.items()
        ]
        return FormWriter(program, target, weights, forms, grids, drifts).write(), rows

    def _name(self, site: Site) -> str:
        return site.node.source.module or self.weight_name(site) or site.node.name


def _sensitive(methods: Sequence[_Method]) -> set[str | None]:
    """The few weights that would lose as much in 4 bits as all the others together.

    They are those that score a vocabulary, and the small ones among layers on one input, as keys and values that
    several queries share.
    """
    sites = [(site, method.weight_name(site)) for method in methods for site in method.sites]
    tables = {site.weights[0].tensor.shape for site, _ in sites if site.kind is Kind.EMBEDDING}
    heads = {shape[::order] for shape in tables if shape[0] >= _VOCABULARY for order in (1, -1)}  # type: ignore[operator]
    shapes: dict[Site, Any] = {site: site.weights[0].tensor.shape for site, _ in sites if site.kind is Kind.LINEAR}
    largest = Counter[Value]()
    for site, shape in shapes.items():
        largest |= {site.inputs[0]: math.prod(shape)}
    return {
        name
        for site, name in sites
        if site in shapes and (shapes[site] in heads or 2 * math.prod(shapes[site]) <= largest[site.inputs[0]])
    }


def _choices(site: Site, scheme: Form, grids: Mapping[Value, Grid]) -> list[Form]:
    """The forms that the site may take, the fastest first."""
    if scheme is Form.INT4:
        return [scheme]
    static = [Form.STATIC] * (bool(site.activations) and all(value in grids for value in site.activations))
    dynamic = [Form.DYNAMIC] * (site.kind is Kind.LINEAR and scheme is not Form.WEIGHTS)
    forms = [*static, *dynamic, Form.WEIGHTS if site.weights else Form.FLOAT]
    return forms if scheme is Form.STATIC else forms[:1]


def _best(site: Site, choices: list[Form], errors: Mapping[tuple[Site, Form], float]) -> Form:
    """The first form whose activations add little to the error that its weights alone have."""
    floor = errors.get((site, choices[-1]), 0)
    return next(form for form in choices if errors.get((site, form), 0) <= floor + TOLERANCE)
