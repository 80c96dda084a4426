"""Choosing each site's form: by its own error, and then by that of the program's results."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from exjax.passes.layers import PLAIN_SUM
from exjax.quantization.calibration import Errors
from exjax.quantization.errors import LOST, RUINED
from exjax.quantization.forms import Form
from exjax.quantization.sites import Kind, Site
from exjax_ir.graph import Value
from exjax_ir.quantization import Quantization

Forms = Mapping[Site, Form]
# Rounding that suits a layer costs it 1 to 3%. Outliers in its input cost it far more.
TOLERANCE = 0.05
# What rounded activations usually add to the error of a site.
_USUAL = 0.02
# A sum's scale may be this many times a term's, which leaves the term 32 steps.
_COARSEST = 8
# Each attempt compiles the program. These are enough to find one site among 256.
_MOST_ATTEMPTS = 17


def candidates(site: Site, scheme: Form, ranges: Mapping[Value, Quantization]) -> list[Form]:
    """The quantized forms that the site may take, the fastest first."""
    forms = []
    may_be_static = scheme is Form.STATIC and site.kind is not Kind.EXPERTS
    if may_be_static and _has_ranges(site, ranges) and not _loses_a_term(site, ranges):
        forms.append(Form.STATIC)
    if scheme in (Form.STATIC, Form.DYNAMIC) and site.kind in (Kind.LINEAR, Kind.EXPERTS):
        forms.append(Form.DYNAMIC)
    if site.weights and scheme is not Form.FLOAT:
        forms.append(Form.INT4 if scheme is Form.INT4 else Form.WEIGHTS)
    return forms


def _has_ranges(site: Site, ranges: Mapping[Value, Quantization]) -> bool:
    return bool(site.activations) and all(value in ranges for value in site.activations)


def _loses_a_term(site: Site, ranges: Mapping[Value, Quantization]) -> bool:
    """The caller may take a large term away from a sum again, and then no error that was measured shows the loss."""
    if not site.is_returned or not PLAIN_SUM.matches(site.node):
        return False
    coarsest = max(ranges[value].scale for value in site.activations)
    return coarsest > _COARSEST * min(ranges[term].scale for term in site.inputs)


def first_that_suits(site: Site, errors: Mapping[Form, Errors]) -> Form:
    """A form must keep the ordinary values, and its activations must add little to the error of the weights alone."""
    floor = _of_weights(site, errors).by_vector
    for form, error in errors.items():
        is_kept = error.by_value <= (RUINED if form is Form.INT4 else LOST)
        if is_kept and error.by_vector <= floor + TOLERANCE:
            return form
    return Form.FLOAT


def _of_weights(site: Site, errors: Mapping[Form, Errors]) -> Errors:
    return list(errors.values())[-1] if site.weights and errors else Errors(0, 0)


def allowed_error(forms: Forms, errors: Mapping[Site, Mapping[Form, Errors]]) -> float:
    """Twice what the sites' independent errors add up to. Results that are off by more have magnified one."""
    usual = [
        min(errors[site][form].worst, _of_weights(site, errors[site]).worst + _USUAL)
        for site, form in forms.items()
        if form is not Form.FLOAT
    ]
    return min(max(2 * math.hypot(*usual), TOLERANCE), RUINED)


def fall_back(wanted: Forms, is_close: Callable[[Forms], bool]) -> Forms:
    """`wanted`, if the results stay close. Otherwise the sites that spoil them get float activations, or stay float."""
    if is_close(wanted):
        return wanted
    weights_only = {
        site: Form.WEIGHTS if form in (Form.STATIC, Form.DYNAMIC) else form
        for site, form in wanted.items()
        if site.weights
    }
    safe = _most_of(weights_only, dict.fromkeys(wanted, Form.FLOAT), is_close)
    faster = {site: form for site, form in wanted.items() if not site.weights or safe[site] is not Form.FLOAT}
    return _most_of(faster, safe, is_close)


def _most_of(wanted: Forms, forms: Forms, is_close: Callable[[Forms], bool]) -> Forms:
    """`forms`, with as much of `wanted` as bisection shows to be harmless."""
    groups = deque[Sequence[Site]]([[site for site in wanted if wanted[site] is not forms[site]]])
    for _ in range(_MOST_ATTEMPTS):
        if not groups:
            break
        group = groups.popleft()
        attempt = {**forms, **{site: wanted[site] for site in group}}
        if is_close(attempt):
            forms = attempt
        elif middle := len(group) // 2:
            groups += group[:middle], group[middle:]
    return forms
