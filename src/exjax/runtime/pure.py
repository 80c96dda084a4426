"""`exjax.to_jax`: a program as a pure function of its parameters and state."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from exjax.lowering.evaluator import Evaluator
from exjax.lowering.target import Target
from exjax.passes.pipeline import TO_JAX, run_passes
from exjax.runtime import randomness
from exjax.runtime.inputs import InputChecker, check_fits, checked
from exjax.runtime.options import find_precision
from exjax.runtime.structure import Binder, unflatten
from exjax.weights import owned
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.program import InputKind, OutputKind, Program
from exjax_kernels.context import Context, Effects
from exjax_kernels.dtypes import canonical
from exjax_kernels.registry import Registry

Arrays = dict[str, Any]


def to_jax(
    program: Program, *, precision: str = "highest", registry: Registry | None = None, platform: str | None = None
) -> tuple[Callable[..., tuple[Any, Arrays]], Arrays, Arrays]:
    """Returns `apply, params, state`, for `out, state = apply(params, state, *args, **kwargs)`.

    `params` and `state` hold the parameters and the buffers as PyTorch does, by its names. The new value of an input
    that the program mutates is added to the returned state. Kernels are chosen for `platform`, by default JAX's own.
    """
    target, dot_precision = Target.of(registry, platform or jax.default_backend()), find_precision(precision)
    lowered = run_passes(program, target, TO_JAX)
    if host := next((node for node in lowered.graph.walk() if not node.subgraphs and target.needs_host(node)), None):
        raise UnsupportedError(
            f"{host!r} needs the values of its inputs on the host, so the program cannot be one pure JAX function. "
            "exjax.compile runs it"
        )
    params, state = (_arrays(program, kind) for kind in (InputKind.PARAMETER, InputKind.BUFFER))
    constants = {name: owned(lowered.weights[name]) for name in lowered.inputs(InputKind.CONSTANT_TENSOR)}
    if draws := randomness.draws(lowered.graph):
        state[randomness.KEY] = jax.device_put(randomness.initial_key())
    graph, signature, call = lowered.graph, lowered.graph_signature, lowered.call
    bind, check = Binder(lowered), InputChecker(lowered)

    def apply(params: Mapping[str, Any], state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Arrays]:
        user_inputs = iter(check(bind(args, kwargs)))
        sources = {InputKind.PARAMETER: params, InputKind.BUFFER: state, InputKind.CONSTANT_TENSOR: constants}
        inputs = [
            checked(spec.name, value.type, _entry(sources[spec.kind], spec.name, spec.kind))
            if spec.kind in sources
            else next(user_inputs)
            for spec, value in zip(signature.input_specs, graph.inputs)
        ]
        key = randomness.key_data(_entry(state, randomness.KEY, InputKind.BUFFER)) if draws else None
        ctx = Context(target.platform, dot_precision, Effects(key))
        outputs = [_as_jax(output) for output in Evaluator(target, ctx).run(graph, *inputs)]
        pairs = list(zip(signature.output_specs, outputs))
        new_state = {**state, **{spec.target: output for spec, output in pairs if spec.target}}
        if draws:
            new_state[randomness.KEY] = ctx.effects.key
        return unflatten(call.result, (out for spec, out in pairs if spec.kind is OutputKind.USER_OUTPUT)), new_state

    return apply, params, state


def _arrays(program: Program, kind: InputKind) -> Arrays:
    arrays = {}
    for name, value in program.inputs(kind).items():
        array, dtype = owned(program.weights[name]), canonical(value.tensor.dtype)
        if dtype.kind in "iu" and dtype != array.dtype:
            check_fits(name, array, dtype)
        arrays[name] = jax.device_put(array)
    return arrays


def _entry(source: Any, name: str, kind: InputKind) -> Any:
    if not isinstance(source, Mapping) or name not in source:
        which = "params" if kind is InputKind.PARAMETER else "state"
        raise InputError(f"{which} has no entry {name!r}; the call is apply(params, state, *args), with to_jax's dicts")
    return source[name]


def _as_jax(output: Any) -> Any:
    return jax.numpy.array(output) if hasattr(output, "shape") and not isinstance(output, jax.Array) else output
