"""`exjax.to_stablehlo`: a program as a `jax.export.Exported`, which runs with JAX alone."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from exjax._support.weights import owned
from exjax.backends import make_target
from exjax.frontends.custom_ops import check_writes
from exjax.lowering.failures import show_failure
from exjax.lowering.polymorphism import PolymorphicEvaluator, shape_of, symbolic_dims
from exjax.lowering.target import Target
from exjax.passes.pipeline import run_passes
from exjax.runtime.calling import randomness
from exjax.runtime.calling.structure import unflatten
from exjax_ir.errors import ExecutionError, InputError, UnsupportedError
from exjax_ir.graph import DELEGATE, Graph
from exjax_ir.program import InputKind, OutputKind, Program, Tree, check_is_program
from exjax_ir.types import FixedType, TensorType
from exjax_kernels.context import Effects, no_failure
from exjax_kernels.jax_private import using_settings
from exjax_kernels.registry import Ability, Registry

# The entry of a state that is false in a state of zeros, which therefore starts from the program's saved values.
RESUME = "_resume"
# JAX serializes to a FlatBuffer, whose offsets have 31 bits.
MAX_WEIGHT_BYTES = 2**31 - 2**24
# An op's location then has its node's name, and none of this machine's paths. Without "full", JAX would keep one frame.
_WITHOUT_TRACEBACKS = {"jax_include_full_tracebacks_in_locations": True, "jax_traceback_in_locations_limit": 0}
_PLAIN_KINDS = {"record": "dict", "namedtuple": "tuple"}
_REFUSALS = (ExecutionError, ValueError, TypeError, NotImplementedError, jax.errors.InconclusiveDimensionOperation)


def to_stablehlo(
    program: Program,
    platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
    *,
    precision: str = "highest",
    registry: Registry | None = None,
) -> jax.export.Exported:
    """The result holds the weights: `out = exported.call(*args, **kwargs)`, without the arguments that are fixed.

    For a program with state it is `out, state = exported.call(state, *args, **kwargs)`, and a state of zeros starts
    afresh. If the program mutates inputs, a dict of their new values is one more result.
    """
    platforms = [platforms] if isinstance(platforms, str) else list(dict.fromkeys(platforms))
    target = _target(registry, platforms, precision)
    check_is_program(program)
    check_writes(program, target)
    with jax.enable_x64(True):
        lowered = run_passes(program, target)
        _check_pure(lowered.graph, target)
        _check_exportable(lowered)
        # A size of 1 is allowed if JAX can lower for it. Otherwise sizes are 2 or more, as PyTorch's tracing assumed.
        for smallest in (1, 2) if lowered.constraints.ranges else (1,):
            try:
                return _export(lowered, target, platforms, symbolic_dims(lowered, smallest))
            except _REFUSALS as error:
                refusal = error
    raise UnsupportedError(
        f"JAX cannot export the program for {', '.join(platforms)}; try fewer platforms or static shapes, or run it "
        f"with exjax.compile. {refusal}"
    ) from refusal


def _export(lowered: Program, target: Target, platforms: Sequence[str], symbols: dict[str, Any]) -> jax.export.Exported:
    weights = {name: owned(weight) for name, weight in lowered.weights.items()}
    saved = {name: weights[name] for name in lowered.mutated(OutputKind.BUFFER_MUTATION)}
    if randomness.draws(lowered.graph):
        saved[randomness.KEY] = randomness.initial_key()
    signature, names = lowered.graph_signature, _arguments(lowered)

    def exported(*args: Any, **kwargs: Any) -> Any:
        given, args = (args[0], args[1:]) if saved else ({}, args)
        state = {name: jnp.where(given[RESUME], given[name], array) for name, array in saved.items()}
        user_inputs = dict(zip(jax.tree.leaves(names), jax.tree.leaves((args, kwargs)), strict=True))
        held = weights | state
        inputs = [
            value.type.value
            if isinstance(value.type, FixedType)
            else (user_inputs if spec.kind is InputKind.USER_INPUT else held)[spec.name]
            for spec, value in zip(signature.input_specs, lowered.graph.inputs)
        ]
        ctx = target.context(Effects(state.get(randomness.KEY), no_failure()))
        ctx.can_raise = False
        outputs: dict[OutputKind, dict[Any, Any]] = {kind: {} for kind in OutputKind}
        results = PolymorphicEvaluator(target, ctx, symbols=symbols).run(lowered.graph, *inputs)
        for index, (spec, output) in enumerate(zip(signature.output_specs, show_failure(lowered, results, ctx))):
            outputs[spec.kind][spec.target or index] = None if output is None else jnp.asarray(output)
        out = unflatten(_plain(lowered.call.result), iter(outputs[OutputKind.USER_OUTPUT].values()))
        state |= outputs[OutputKind.BUFFER_MUTATION] | {RESUME: jnp.asarray(True)} if saved else {}
        if ctx.effects.key is not None:
            state[randomness.KEY] = ctx.effects.key
        extras = [extra for extra in (state, outputs[OutputKind.USER_INPUT_MUTATION]) if extra]
        return (out, *extras) if extras else out

    types = jax.tree.map(lambda name: lowered.user_inputs[name].tensor, names)
    args, kwargs = jax.tree.map(lambda type: jax.ShapeDtypeStruct(shape_of(type, symbols), type.dtype), types)
    if saved:
        args = (saved | {RESUME: np.False_}, *args)
    with using_settings(_WITHOUT_TRACEBACKS):
        return jax.export.export(jax.jit(exported), platforms=platforms)(*args, **kwargs)


def _target(registry: Registry | None, platforms: Sequence[str], precision: str) -> Target:
    """One graph serves all the platforms."""
    if not platforms or not all(platform in ("cpu", "cuda", "rocm", "tpu") for platform in platforms):
        raise InputError(f"platforms must be some of cpu, cuda, rocm and tpu, not {platforms}")
    platform = platforms[0] if len(platforms) == 1 else "portable"
    return make_target(registry, platform, precision, needs=Ability.EXPORT, delegates=False)


def _check_exportable(program: Program) -> None:
    for name, value in program.user_inputs.items():
        if not isinstance(value.type, TensorType | FixedType):
            raise UnsupportedError(
                f"`{name}` is a Python number that varies, but StableHLO takes only arrays; "
                "export the model with it fixed, or as a tensor"
            )
    if (size := sum(weight.nbytes for weight in program.weights.values())) > MAX_WEIGHT_BYTES:
        raise UnsupportedError(
            f"the weights take {size / 2**30:.1f} GiB, and a serialized export holds less than 2; "
            "to keep them outside it, give to_jax's function to jax.export"
        )


def _arguments(program: Program) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments, with the name of an input at each leaf."""
    leaves = (None if isinstance(value.type, FixedType) else name for name, value in program.user_inputs.items())
    arguments = list(unflatten(_plain(program.call.arguments), leaves).items())
    positional, keywords = arguments[: program.call.positional], arguments[program.call.positional :]
    return tuple(v for _, v in positional if jax.tree.leaves(v)), {k: v for k, v in keywords if jax.tree.leaves(v)}


def _plain(tree: Tree) -> Tree:
    """Only tuples, lists and dicts with string keys can be read back without registering a type."""
    kind = _PLAIN_KINDS.get(tree.kind, tree.kind)
    return Tree(kind, tuple(map(_plain, tree.children)), tuple(map(str, tree.keys)))


def _check_pure(graph: Graph, target: Target) -> None:
    if host := next((node for node in graph.walk() if node.op != DELEGATE and target.kernel(node).host), None):
        raise UnsupportedError(
            f"{host!r} needs the values of its inputs on the host, so the program cannot be one pure JAX function. "
            "exjax.compile runs it"
        )
