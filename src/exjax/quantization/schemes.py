"""Applying a scheme to each method of a program."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from exjax._support.progress import progress
from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.fuse.batch_norm import fold_batch_norm
from exjax.passes.pipeline import CANONICAL, check_supported, run_passes
from exjax.quantization.calibration import Trials, measure_ranges
from exjax.quantization.choices import Forms, allowed_error, candidates, fall_back, first_that_suits
from exjax.quantization.experts import group_batched_products, routers
from exjax.quantization.forms import Form, FormWriter, bits_of
from exjax.quantization.leftovers import already_quantized, left_in_float
from exjax.quantization.parts import Compile, Sample
from exjax.quantization.report import LayerReport, Report, ResultReport
from exjax.quantization.results import Results
from exjax.quantization.sites import Kind, Site, connected, find_sites, weight_origins
from exjax.quantization.weights import Store, Weights
from exjax_ir.graph import Value
from exjax_ir.program import Program, with_methods
from exjax_ir.quantization import Quantization

SCHEMES = (Form.STATIC, Form.DYNAMIC, Form.WEIGHTS, Form.INT4)
# Ranges come from every sample, errors from the first few.
ERROR_SAMPLES = 16
# Hessians come from the first so many samples, or from those that have so many bytes. Their activations are all kept.
_HESSIAN_SAMPLES, _HESSIAN_BYTES = 1024, 2**25
_VOCABULARY = 8192  # rows, from which a table is taken for one
# Weights need no kernels, so a program with custom ops can be quantized without its registry.
_CANONICAL = tuple(step for step in CANONICAL if step is not check_supported)
_PREPARE = (*_CANONICAL, fold_batch_norm, group_batched_products, remove_dead_code)
_SKIPPED, _ROUTES = "skip= names it", "it routes tokens to experts"
_HUGE, _SPOILS = "its huge values would cost it the others", "rounding it spoils the results of the samples"


class Calls(NamedTuple):
    """Samples for one method. The results to check are its first ones, as many as there are `result_names`."""

    method: str
    samples: Iterator[Sample]
    result_names: Sequence[str]
    error_samples: int = ERROR_SAMPLES


def apply_scheme(
    program: Program, target: Target, scheme: Form, skip: Collection[str], calls: Sequence[Calls], compile: Compile
) -> tuple[Program, Report]:
    """The methods with samples go first. The others take forms that need none, and no less safe ones than those did."""
    store, names = Store(), (program.name, *program.methods)
    methods = {name: _Method(program.method(name), target, scheme, skip, store) for name in names}
    if scheme is Form.INT4:
        _spare_sensitive_weights(list(methods.values()))
    written: dict[str, Program] = {}
    results: list[ResultReport] = []
    for name, samples, result_names, error_samples in calls:
        if (first := list(itertools.islice(samples, error_samples))) and methods[name].sites:
            written[name], errors = methods[name].calibrated(first, samples, len(result_names), compile)
            results += [ResultReport(result_names[place], error) for place, error in errors.items()]
    in_order = [methods[name] for name in dict.fromkeys([*written, *names])]
    settled = [pair for method in in_order for pair in method.weight_forms()]
    safest = dict(sorted(settled, key=lambda pair: list(Form).index(pair[1])))
    written |= {name: methods[name].without_samples(safest) for name in names if name not in written}
    own, *others = quantized = [store.with_copies(written[name]) for name in names]

    rows: list[LayerReport] = []
    for method in in_order:
        known = {row.name for row in rows}
        rows += [row for row in method.rows if row.name not in known]
    reasons = {name: reason for method in in_order[::-1] for name, reason in method.reasons.items()}
    kept = dict.fromkeys(name for method in in_order for name in already_quantized(method.program))
    return with_methods(own, others), Report(rows, results, left_in_float(quantized, reasons), kept)


class _Method:
    """`sites` has the scheme for each of the method's sites. `reasons` says why a weight, by its name, stays float."""

    def __init__(self, program: Program, target: Target, scheme: Form, skip: Collection[str], store: Store) -> None:
        self.program, self.target = run_passes(program, target, _PREPARE), target
        self.origins = weight_origins(self.program, target)
        self.weights = Weights(self.program, target, self.origins, store)
        sites, skipped = find_sites(self.program, self.origins, skip)
        self.sites = {site: scheme for site in sites if site.weights or scheme is Form.STATIC}
        self.reasons: dict[str, str] = {}
        self.rows: list[LayerReport] = []
        self._forms: Forms = {}
        self._leave(skipped, _SKIPPED)
        self._leave(routers(self.program, sites), _ROUTES)

    def weight_name(self, site: Site) -> str | None:
        return self.origins[site.weights[0]].name if site.weights else None

    def weight_forms(self) -> list[tuple[Any, Form]]:
        """The forms that samples have chosen, each with what identifies its site in other methods."""
        return [(self._identity(site), form) for site, form in self._forms.items() if site.weights]

    def without_samples(self, settled: Mapping[Any, Form]) -> Program:
        forms = {site: choices[0] for site, choices in self._candidates({}).items() if choices}
        for site in progress(list(forms), "Quantizing"):
            if (known := settled.get(self._identity(site))) is not None:
                forms[site] = max(forms[site], known, key=list(Form).index)
            elif any(self._would_be_lost(site, weight, forms[site]) for weight in site.weights):
                forms[site] = Form.FLOAT
                self._leave([site], _HUGE)
        self.rows = [self._row(site, forms.get(site, Form.FLOAT), None) for site in self.sites if site.weights]
        return FormWriter(self.program, self.target, self.weights, forms, {}).write()

    def calibrated(
        self, first: Sequence[Sample], rest: Iterator[Sample], result_count: int, compile: Compile
    ) -> tuple[Program, dict[int, float]]:
        """Also gives the errors of the results that were measured, by their places."""
        program, target, weights, ranges = self.program, self.target, self.weights, {}
        if Form.STATIC in self.sites.values():
            ranges = measure_ranges(program, self.sites, itertools.chain(first, rest), compile)
        if narrow := [site for site, scheme in self.sites.items() if scheme is Form.INT4]:
            # Only here, since it imports SciPy, which takes time and cannot be done while Python exits.
            from exjax.quantization.compensation import compensate

            compensate(program, narrow, weights, _for_hessians(first, rest), compile)
        trials = self._candidates(ranges)
        for site in progress([site for site in trials if trials[site]], "Quantizing"):
            for rows in map(site.rows, site.weights):
                weights.rounded(rows, bits_of(site, rows, trials[site][0]))
        errors, drifts = Trials(program, target, weights, trials, ranges).measure(first, compile)
        outputs = program.user_outputs[:result_count]
        results = Results(program, outputs, {site.node for site in self.sites}, first, compile)

        @functools.cache
        def errors_with(*forms: tuple[Site, Form]) -> dict[Value, float]:
            return results.errors(FormWriter(results.program, target, weights, dict(forms), ranges, drifts).write())

        def is_close(attempt: Forms) -> bool:
            forms = self._connected(attempt)
            found, allowed = errors_with(*forms.items()), allowed_error(forms, errors)
            return all(found[value] <= allowed for value in results.judged)

        wanted = self._connected({site: first_that_suits(site, errors[site]) for site in self.sites})
        self._forms = forms = self._connected(fall_back(wanted, is_close))
        self._leave([site for site, form in forms.items() if form is Form.FLOAT], _SPOILS)
        self.rows = [
            self._row(site, form, 0.0 if form is Form.FLOAT else errors[site][form].worst)
            for site, form in forms.items()
        ]
        found = errors_with(*forms.items())
        by_place = {place: found[v] for place, v in enumerate(outputs) if isinstance(v, Value) and v in found}
        return FormWriter(program, target, weights, forms, ranges, drifts).write(), by_place

    def _leave(self, sites: Sequence[Site], reason: str) -> None:
        for site in sites:
            for weight in site.weights:
                self.reasons.setdefault(self.origins[weight].name, reason)
        self.sites |= {site: Form.FLOAT for site in sites if site in self.sites}

    def _identity(self, site: Site) -> Any:
        return site.kind, *(self.weights.numbers[weight] for weight in site.weights)

    def _would_be_lost(self, site: Site, weight: Value, form: Form) -> bool:
        rows = site.rows(weight)
        return self.weights.would_be_lost(rows, bits_of(site, rows, form))

    def _candidates(self, ranges: Mapping[Value, Quantization]) -> dict[Site, list[Form]]:
        return {site: candidates(site, scheme, ranges) for site, scheme in self.sites.items()}

    def _connected(self, forms: Forms) -> Forms:
        """Without the weightless sites that are float, or that a float op reads."""
        kept = set(connected(self.program, [site for site, form in forms.items() if form is Form.STATIC]))
        return {site: form for site, form in forms.items() if site.weights or site in kept}

    def _row(self, site: Site, form: Form, error: float | None) -> LayerReport:
        name = site.node.source.module or self.weight_name(site) or site.node.name
        return LayerReport(name, site.node.op.split(".")[1], form.value, error)


def _for_hessians(first: Sequence[Sample], rest: Iterator[Sample]) -> list[Sample]:
    """An array that the samples share, as an empty cache is, does not count."""
    samples, shared, size = list[Sample](), {*map(id, first[0])}, 0
    for sample in itertools.islice(itertools.chain(first, rest), _HESSIAN_SAMPLES):
        samples.append(sample)
        size += sum(getattr(value, "nbytes", 0) for value in sample if id(value) not in shared)
        if size >= _HESSIAN_BYTES and len(samples) >= len(first):
            break
    return samples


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
        narrow = [site for site, scheme in method.sites.items() if scheme is Form.INT4]
        method.sites |= {site: Form.WEIGHTS for site in narrow if method.weight_name(site) in sensitive}
