"""Applying a scheme to each method of a program."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.fuse.batch_norm import fold_batch_norm
from exjax.passes.pipeline import CANONICAL, check_supported, run_passes
from exjax.quantization.calibration import Compile, Sample, Trials, measure_ranges
from exjax.quantization.choices import Forms, allowed_error, candidates, fall_back, first_that_suits
from exjax.quantization.forms import Form, FormWriter
from exjax.quantization.report import LayerReport
from exjax.quantization.results import Results
from exjax.quantization.sites import Kind, Site, connected, find_sites, weight_origins
from exjax.quantization.weights import Store, Weights
from exjax_ir.graph import Value
from exjax_ir.program import Program, with_methods
from exjax_ir.quantization import Quantization

SCHEMES = (Form.STATIC, Form.DYNAMIC, Form.WEIGHTS, Form.INT4)
# Ranges come from every sample, errors from the first few.
_ERROR_SAMPLES = 16
_VOCABULARY = 8192  # rows, from which a table is taken for one
# Weights need no kernels, so a program with custom ops can be quantized without its registry.
_PREPARE = (*(step for step in CANONICAL if step is not check_supported), fold_batch_norm, remove_dead_code)


def apply_scheme(
    program: Program, target: Target, scheme: Form, skip: Collection[str], samples: Iterator[Sample], compile: Compile
) -> tuple[Program, list[LayerReport], dict[int, float]]:
    """Also gives the errors of the results that were measured, by their places.

    The samples are calls of the program's own method. The others take forms that need none.
    """
    store = Store()
    methods = [_Method(program.method(name), target, scheme, skip, store) for name in (program.name, *program.methods)]
    if scheme is Form.INT4:
        _spare_sensitive_weights(methods)
    own, *others = methods
    first, written = list(itertools.islice(samples, _ERROR_SAMPLES)), []
    if first and own.sites:
        quantized, rows, errors = own.calibrated(first, samples, compile)
    else:
        quantized, rows = own.without_samples()
        errors = {}
    for method in others:
        other, other_rows = method.without_samples()
        known = {row.name for row in rows}
        rows += [row for row in other_rows if row.name not in known]
        written.append(other)
    return with_methods(quantized, written), rows, errors


class _Method:
    """`sites` has the scheme for each of the method's sites."""

    def __init__(self, program: Program, target: Target, scheme: Form, skip: Collection[str], store: Store) -> None:
        self.program, self.target, self.store = run_passes(program, target, _PREPARE), target, store
        self.origins = weight_origins(self.program, target)
        sites = find_sites(self.program, self.origins, skip)
        self.sites = {site: scheme for site in sites if site.weights or scheme is Form.STATIC}

    def weight_name(self, site: Site) -> str | None:
        return self.origins[site.weights[0]].name if site.weights else None

    def without_samples(self) -> tuple[Program, list[LayerReport]]:
        weights = self._weights()
        forms = {
            site: Form.FLOAT if weights.would_be_lost(site) else choices[0]
            for site, choices in self._candidates({}).items()
            if choices
        }
        rows = [self._row(site, form, None) for site, form in forms.items()]
        return FormWriter(self.program, self.target, weights, forms, {}).write(), rows

    def calibrated(
        self, first: Sequence[Sample], rest: Iterator[Sample], compile: Compile
    ) -> tuple[Program, list[LayerReport], dict[int, float]]:
        program, target, weights, ranges = self.program, self.target, self._weights(), {}
        if Form.STATIC in self.sites.values():
            ranges = measure_ranges(program, self.sites, itertools.chain(first, rest), compile)
        errors, drifts = Trials(program, target, weights, self._candidates(ranges), ranges).measure(first, compile)
        results = Results(program, {site.node for site in self.sites}, first, compile)

        @functools.cache
        def errors_with(*forms: tuple[Site, Form]) -> dict[Value, float]:
            return results.errors(FormWriter(results.program, target, weights, dict(forms), ranges, drifts).write())

        def is_close(attempt: Forms) -> bool:
            forms = self._connected(attempt)
            found, allowed = errors_with(*forms.items()), allowed_error(forms, errors)
            return all(found[value] <= allowed for value in results.judged)

        wanted = self._connected({site: first_that_suits(site, errors[site]) for site in self.sites})
        forms = self._connected(fall_back(wanted, is_close))
        rows = [
            self._row(site, form, 0.0 if form is Form.FLOAT else errors[site][form].worst)
            for site, form in forms.items()
        ]
        found = errors_with(*forms.items())
        outputs = enumerate(program.user_outputs)
        by_place = {place: found[value] for place, value in outputs if isinstance(value, Value) and value in found}
        return FormWriter(program, target, weights, forms, ranges, drifts).write(), rows, by_place

    def _weights(self) -> Weights:
        biases = [site.layer.bias for site in self.sites if site.layer and site.layer.bias in self.origins]
        wanted = [*(weight for site in self.sites for weight in site.weights), *filter(None, biases)]
        return Weights(self.program, self.target, self.origins, wanted, self.store)

    def _candidates(self, ranges: Mapping[Value, Quantization]) -> dict[Site, list[Form]]:
        return {site: candidates(site, scheme, ranges) for site, scheme in self.sites.items()}

    def _connected(self, forms: Forms) -> Forms:
        """Without the weightless sites that are float, or that a float op reads."""
        kept = set(connected(self.program, [site for site, form in forms.items() if form is Form.STATIC]))
        return {site: form for site, form in forms.items() if site.weights or site in kept}

    def _row(self, site: Site, form: Form, error: float | None) -> LayerReport:
        name = site.node.source.module or self.weight_name(site) or site.node.name
        return LayerReport(name, site.node.op.split(".")[1], form.value, error)


def _spare_sensitive_weights(methods: Sequence[_Method]) -> None:
    """Give 8 bits to the few weights that would lose as much in 4 as all the others together.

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
    small = {site for site, shape in shapes.items() if 2 * math.prod(shape) <= largest[site.inputs[0]]}
    sensitive = {name for site, name in sites if site in small or shapes.get(site) in heads}
    for method in methods:
        method.sites |= {site: Form.WEIGHTS for site in method.sites if method.weight_name(site) in sensitive}
