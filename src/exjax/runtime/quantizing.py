"""`exjax.quantize`: its arguments, and the compiled programs that calibration runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import enable_x64

from exjax._support.progress import progress
from exjax.backends import make_target
from exjax.passes.pipeline import check_is_program
from exjax.quantization.calibration import Sample
from exjax.quantization.forms import Form
from exjax.quantization.gradients import refuse_dropped_gradients
from exjax.quantization.report import Report, ResultReport, show
from exjax.quantization.schemes import SCHEMES, apply_scheme
from exjax.quantization.sites import check_module_names
from exjax.runtime.calling.inputs import InputChecker
from exjax.runtime.calling.structure import Binder, output_names
from exjax.runtime.compiled import compile
from exjax_ir.errors import InputError
from exjax_ir.program import Program
from exjax_kernels.registry import Registry


def quantize(
    program: Program,
    calibration: Iterable[Any] | None = None,
    scheme: str = "int8",
    *,
    skip: Iterable[str] | str = (),
    report: Callable[[Report], Any] | None = show,
    registry: Registry | None = None,
) -> Program:
    """A copy of the program with integer weights: `int8`, `int8-dynamic`, `int8-weights` or `int4-weights`.

    `calibration` yields typical calls, each a tuple of arguments or a dict of them by name; only `int8` needs it.
    The modules in `skip` stay in float. With samples, so does whatever would spoil the results. `report` gets each
    layer's form and error, and the errors of the results; by default it prints them.
    """
    target = make_target(registry, "cpu")
    check_is_program(program)
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise InputError(f"scheme must be one of {', '.join(SCHEMES)}, not {scheme!r}")
    if report is not None and not callable(report):
        raise InputError(f"report= must be a function or None, not {type(report).__name__}")
    modules = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    check_module_names(program, modules)
    samples = _samples(program, calibration, required=scheme == Form.STATIC)
    run = partial(compile, registry=registry)
    result, rows, errors = apply_scheme(program, target, Form(scheme), modules, samples, run)
    if report:
        names = output_names(program)
        report(Report(rows, (ResultReport(names[place], error) for place, error in errors.items())))
    return refuse_dropped_gradients(program, result)


def _samples(program: Program, calibration: Iterable[Any] | None, required: bool) -> Iterator[Sample]:
    """Checked copies of each call's flat inputs: a loader may fill the same array again."""
    example = "such as [(x,) for x in batches]"
    if not isinstance(calibration, Iterable | None) or isinstance(calibration, str | Mapping):
        raise InputError(f"calibration must yield tuples of arguments, {example}; it is a {type(calibration).__name__}")
    bind, check, index = Binder(program), InputChecker(program), -1
    for index, call in enumerate(() if calibration is None else progress(calibration, "Calibrating")):
        args = call if isinstance(call, tuple | list) else () if isinstance(call, Mapping) else (call,)
        try:
            with enable_x64(True):
                inputs = check(bind(args, call if isinstance(call, Mapping) else {}))
            inputs = [np.array(value) if hasattr(value, "shape") else value for value in inputs]
            for name, value in zip(program.user_inputs, inputs):
                if jnp.issubdtype(np.asarray(value).dtype, jnp.inexact) and not np.isfinite(value).all():
                    raise InputError(f"`{name}` is not finite: it holds NaN or infinity; leave that sample out")
        except InputError as error:
            raise InputError(f"calibration sample {index}: {error.args[0]}") from error
        yield inputs
    if required and index < 0:
        raise InputError(
            f"the calibration data is empty, but int8 needs typical inputs, {example}; "
            "int8-dynamic, int8-weights and int4-weights need none"
        )
