"""`exjax.to_jax`: a program as a pure function of its parameters and state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from exjax._support.weights import owned
from exjax.lowering.evaluator import Evaluator
from exjax.lowering.target import Target
from exjax.passes.pipeline import run_passes
from exjax.passes.rewrite import constant_weights
from exjax.runtime.calling import randomness
from exjax.runtime.calling.inputs import InputChecker, checked
from exjax.runtime.calling.structure import Binder, unflatten
from exjax.runtime.sharding.explicit_axes import run_with_automatic_axes
from exjax_ir.errors import InputError, UnsupportedError
from exjax_ir.graph import DELEGATE, Graph, Value
from exjax_ir.layout import convert
from exjax_ir.program import InputKind, OutputKind, OutputSpec, Program
from exjax_ir.types import TensorType
from exjax_kernels.context import Effects
from exjax_kernels.dtypes import canonical
from exjax_kernels.registry import Ability, Registry

Arrays = dict[str, Any]


def to_jax(
    program: Program,
    *,
    precision: str = "highest",
    registry: Registry | None = None,
    platform: str | None = None,
    trainable: bool = True,
    native: bool = True,
) -> tuple[Callable[..., tuple[Any, Arrays]], Arrays, Arrays]:
    """Returns `apply, params, state`, for `out, state = apply(params, state, *args, **kwargs)`.

    `params` and `state` hold the parameters and the buffers as PyTorch does, by its names. The new value of an input
    that the program mutates is added to the returned state. Kernels are chosen for `platform`, by default JAX's own.

    With `trainable=False` the program is folded, fused and packed as `compile` runs it, and has no gradient. `params`
    then holds every weight that is never written, in its kernel's own form, and `state` the others.
    `native` is `compile`'s.
    """
    target = _target(registry, platform or jax.default_backend(), precision, trainable, native)
    lowered = run_passes(program, target)
    check_pure(lowered.graph, target)
    if trainable:
        params, state = (_arrays(program, program.inputs(kind)) for kind in (InputKind.PARAMETER, InputKind.BUFFER))
    else:
        params, state = _prepared(lowered)
    constants = {name: owned(lowered.weights[name]) for name in lowered.weights.keys() - params.keys() - state.keys()}
    sources = dict.fromkeys(params, "params") | dict.fromkeys(state, "state")
    in_own_layout = {*constants, *(() if trainable else params)}
    if draws := randomness.draws(lowered.graph):
        state[randomness.KEY] = jax.device_put(randomness.initial_key())
    graph, signature, call = lowered.graph, lowered.graph_signature, lowered.call
    bind, check = Binder(lowered), InputChecker(lowered)
    targets = [_name_in_state(spec, state) for spec in signature.output_specs]
    too_large = _beyond_float32(graph)

    def run(inputs: Sequence[Any], key: Any) -> tuple[list[Any], Any]:
        ctx = target.context(Effects(key))
        outputs = Evaluator(target, ctx).run(graph, *inputs)
        return [_as_jax(in_torch_order(*pair)) for pair in zip(outputs, graph.outputs)], ctx.effects.key

    def apply(params: Mapping[str, Any], state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Arrays]:
        if too_large and canonical(np.float64) != np.float64:
            raise UnsupportedError(f"{too_large} does not fit in float32; turn on jax_enable_x64, or use exjax.compile")
        user_inputs = iter(check(bind(args, kwargs)))
        given = {"params": params, "state": state}

        def weight(name: str, type: TensorType) -> Any:
            array = _entry(given[sources[name]], name, sources[name]) if name in sources else constants[name]
            if name in in_own_layout:
                return checked(name, type.with_shape(type.array_shape), array)
            return convert(checked(name, type, array), (), type.layout)

        inputs = [
            _in_own_layout(next(user_inputs), value)
            if spec.kind is InputKind.USER_INPUT
            else weight(spec.name, value.tensor)
            for spec, value in zip(signature.input_specs, graph.inputs)
        ]
        if not trainable:
            inputs = [_no_gradient(x) if isinstance(x, jax.core.Tracer) else x for x in inputs]
        key = _key(state) if draws else None
        outputs, key = run_with_automatic_axes(run, lowered, inputs, key)
        new_state = {**state, **{name: output for name, output in zip(targets, outputs) if name}}
        if draws:
            new_state[randomness.KEY] = key
        return unflatten(call.result, (output for name, output in zip(targets, outputs) if not name)), new_state

    return apply, params, state


@jax.custom_jvp
def _no_gradient(array: jax.Array) -> jax.Array:
    return array


@_no_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise UnsupportedError("a function from to_jax(trainable=False) has no gradient; leave trainable=True")


def _target(registry: Registry | None, platform: str, precision: str, trainable: bool, native: bool) -> Target:
    """Kernels know a platform by the name that its devices give, which is "gpu" for every vendor's."""
    if platform not in ("cpu", "gpu", "cuda", "rocm", "tpu", jax.default_backend()):
        raise InputError(f"a platform is one of cpu, cuda, rocm and tpu, not {platform!r}")
    if not isinstance(trainable, bool):
        raise InputError(f"trainable= must be True or False, not {trainable!r}")
    platform, needs = "gpu" if platform in ("cuda", "rocm") else platform, Ability.ALL if trainable else Ability.BATCH
    return Target.of(registry, platform, precision, native, needs=needs, delegates=False)


def check_pure(graph: Graph, target: Target) -> None:
    if host := next((node for node in graph.walk() if node.op != DELEGATE and target.kernel(node).host), None):
        raise UnsupportedError(
            f"{host!r} needs the values of its inputs on the host, so the program cannot be one pure JAX function. "
            "exjax.compile runs it"
        )


def in_torch_order(array: Any, value: Any) -> Any:
    type = getattr(value, "type", None)
    return convert(array, type.layout, (), type.shape) if isinstance(type, TensorType) else array


def _in_own_layout(array: Any, value: Value) -> Any:
    return convert(array, (), value.type.layout) if isinstance(value.type, TensorType) else array


def _arrays(program: Program, values: Mapping[str, Value]) -> Arrays:
    """With x64 off, a 64-bit weight is narrowed, provided that its values fit."""
    return {
        name: jax.device_put(checked(name, value.type, in_torch_order(owned(program.weights[name]), value)))
        for name, value in values.items()
    }


def _prepared(lowered: Program) -> tuple[Arrays, Arrays]:
    """The weights that are never written, as their kernels take them; and the others, as PyTorch holds them."""
    weights, constant = (
        lowered.inputs(InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR),
        constant_weights(lowered),
    )
    params = {}
    for name, value in weights.items():
        if value in constant:
            array = constant[value] if isinstance(constant[value], jax.Array) else owned(constant[value])
            is_wide = canonical(array.dtype) != array.dtype
            type = value.tensor.with_shape(array.shape)
            params[name] = jax.device_put(checked(name, type, np.asarray(array) if is_wide else array))
    return params, _arrays(lowered, {name: value for name, value in weights.items() if value not in constant})


def _name_in_state(spec: OutputSpec, state: Arrays) -> str | None:
    """A mutated input must not take the place of a buffer that has the same name."""
    clashes = spec.kind is OutputKind.USER_INPUT_MUTATION and spec.target in state
    return f"{spec.target} (input)" if clashes else spec.target


def _beyond_float32(graph: Graph) -> str:
    """A finite number in a float64 op that would turn infinite with x64 off, if there is one."""
    for node in graph.walk():
        types = [value.type for value in (*node.inputs, *node.outputs)]
        if any(isinstance(type, TensorType) and type.dtype == np.float64 for type in types):
            for argument in node.args.values():
                if isinstance(argument, float) and float(np.finfo(np.float32).max) < abs(argument) < np.inf:
                    return f"{node!r}: {argument}"
    return ""


def _entry(source: Any, name: str, which: str) -> Any:
    if not isinstance(source, Mapping) or name not in source:
        raise InputError(f"{which} has no entry {name!r}; the call is apply(params, state, *args), with to_jax's dicts")
    return source[name]


def _key(state: Any) -> Any:
    key = randomness.key_data(_entry(state, randomness.KEY, "state"))
    return checked(randomness.KEY, randomness.KEY_TYPE, key)


def _as_jax(output: Any) -> Any:
    return jax.numpy.array(output) if hasattr(output, "shape") and not isinstance(output, jax.Array) else output
