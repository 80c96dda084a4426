"""`exjax.quantize`: its arguments, and the compiled programs that calibration runs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import enable_x64

from exjax.backends import make_target
from exjax.generation.calibration import calls_on, is_text
from exjax.passes.pipeline import check_is_program
from exjax.quantization.forms import Form
from exjax.quantization.gradients import refuse_dropped_gradients
from exjax.quantization.parts import Compile, Sample
from exjax.quantization.report import Report, show
from exjax.quantization.schemes import ERROR_SAMPLES, SCHEMES, Calls, apply_scheme
from exjax.quantization.sites import check_module_names
from exjax.runtime.calling.inputs import InputChecker
from exjax.runtime.calling.structure import Binder, output_names
from exjax.runtime.compiled import compile
from exjax_ir.errors import InputError
from exjax_ir.program import Program
from exjax_kernels.registry import Registry

_ERROR_TOKENS = 2048  # of texts, on which errors are measured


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

    `calibration` yields typical calls, each a tuple of arguments or a dict of them by name; for a generator's program
    also texts or lists of token ids. `int8` needs it, and `int4-weights` makes up for its rounding by it. The modules
    in `skip` stay in float. With samples, so does whatever would spoil the results. `report` gets each layer's form
    and error, the errors of the results, and what is left in float; by default it prints them.
    """
    target = make_target(registry, "cpu")
    check_is_program(program)
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise InputError(f"scheme must be one of {', '.join(SCHEMES)}, not {scheme!r}")
    if report is not None and not callable(report):
        raise InputError(f"report= must be a function or None, not {type(report).__name__}")
    modules = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    check_module_names(program, modules)
    run = partial(compile, registry=registry)
    calls = _calls(program, calibration, run, required=scheme == Form.STATIC)
    result, summary = apply_scheme(program, target, Form(scheme), modules, calls, run)
    if report:
        report(summary)
    return refuse_dropped_gradients(program, result)


def _calls(program: Program, calibration: Iterable[Any] | None, run: Compile, required: bool) -> list[Calls]:
    generates = "generation.json" in program.attachments
    example = "such as [text]" if generates else "such as [(x,) for x in batches]"
    if not isinstance(calibration, Iterable | None) or isinstance(calibration, str | Mapping):
        what = "texts or lists of token ids" if generates else "tuples of arguments"
        raise InputError(f"calibration must yield {what}, {example}; it is a {type(calibration).__name__}")
    rest = iter(() if calibration is None else calibration)
    if not (first := list(itertools.islice(rest, 1))):
        if required:
            raise InputError(
                f"the calibration data is empty, but int8 needs typical inputs, {example}; "
                "int8-dynamic, int8-weights and int4-weights need none"
            )
        return []
    samples = itertools.chain(first, rest)
    if not (generates and is_text(first[0])):
        return [Calls(program.name, _samples(program, samples), output_names(program))]
    calls, tokens = calls_on(program, samples, run)
    error_samples = min(_ERROR_TOKENS // tokens, ERROR_SAMPLES) or 1
    # Only the decoder's logits count as a result. What a method leaves in the cache matters by what it does to them.
    return [
        Calls(name, map(partial(Binder(program.method(name)), ()), calls[name]), result_names, error_samples)
        for name, result_names in zip(calls, (["logits"], []))
    ]


def _samples(program: Program, calls: Iterable[Any]) -> Iterator[Sample]:
    """Checked copies of each call's flat inputs: a loader may fill the same array again."""
    bind, check = Binder(program), InputChecker(program)
    overloads = (program.methods[name].call.arguments for name in program.call.overloads if name in program.methods)
    labels = {key for arguments in overloads for key in arguments.keys} - {*program.call.arguments.keys}
    for index, call in enumerate(calls):
        args = call if isinstance(call, tuple | list) else () if isinstance(call, Mapping) else (call,)
        keywords = {key: call[key] for key in call if key not in labels} if isinstance(call, Mapping) else {}
        try:
            with enable_x64(True):
                inputs = check(bind(args, keywords))
            inputs = [np.array(value) if hasattr(value, "shape") else value for value in inputs]
            for name, value in zip(program.user_inputs, inputs):
                if jnp.issubdtype(np.asarray(value).dtype, jnp.inexact) and not np.isfinite(value).all():
                    raise InputError(f"`{name}` is not finite: it holds NaN or infinity; leave that sample out")
        except InputError as error:
            hint = "; only a generator's program takes texts, and then no calls beside them" * isinstance(call, str)
            raise InputError(f"calibration sample {index}: {error.args[0]}{hint}") from error
        yield inputs
