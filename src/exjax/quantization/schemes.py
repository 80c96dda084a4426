"""Choosing each site's form under a scheme."""

import itertools
from collections.abc import Collection, Iterator, Mapping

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
from exjax.quantization.weights import Weights
from exjax_ir.graph import Value
from exjax_ir.program import Program

SCHEMES = (Form.STATIC, Form.DYNAMIC, Form.WEIGHTS, Form.INT4)
# Rounding that suits a layer costs it 1 to 3%. Outliers in its input cost it far more.
TOLERANCE = 0.05
# Ranges come from every sample, errors from the first few.
_ERROR_SAMPLES = 16
# Weights need no kernels, so a program with custom ops can be quantized without its registry.
_PREPARE = (*(step for step in CANONICAL if step is not check_supported), fold_batch_norm, remove_dead_code)


def apply_scheme(
    program: Program, target: Target, scheme: Form, skip: Collection[str], samples: Iterator[Sample], compile: Compile
) -> tuple[Program, Report]:
    program = run_passes(program, target, _PREPARE)
    origins = weight_origins(program, target)
    sites = [site for site in find_sites(program, origins, skip) if site.weights or scheme is Form.STATIC]
    biases = [layer.bias for site in sites if (layer := as_layer(site.node)) and layer.bias in origins]
    weights = Weights(program, target, origins, [*(w for site in sites for w in site.weights), *filter(None, biases)])

    first, grids = list(itertools.islice(samples, _ERROR_SAMPLES)), {}
    if scheme is Form.STATIC:
        grids = measure_grids(program, sites, itertools.chain(first, samples), compile)
    choices = {site: _choices(site, scheme, grids) for site in sites}
    trials = {site: [form for form in forms if form is not Form.FLOAT] for site, forms in choices.items()}
    errors = measure_errors(program, target, weights, trials, grids, first, compile) if first and sites else {}

    forms = {site: _best(site, choices[site], errors) for site in sites}
    kept = set(connected(program, [site for site in sites if forms[site] is Form.STATIC]))
    forms = {site: form for site, form in forms.items() if site.weights or site in kept}
    rows = (
        LayerReport(_name(site, origins), site.node.op.split(".")[1], form.value, errors.get((site, form)))
        for site, form in forms.items()
    )
    return FormWriter(program, target, weights, forms, grids).write(), Report(rows)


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


def _name(site: Site, origins: Mapping[Value, Value]) -> str:
    return site.node.source.module or (origins[site.weights[0]].name if site.weights else site.node.name)
