"""The options that `to_jax` and `to_flax` share: they are checked, and become a target and the program to run."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from exjax.backends import make_target
from exjax.frontends.custom_ops import check_writes
from exjax.frontends.pt2.modes import TRAINING_METHOD
from exjax.lowering.shardings import Shardings
from exjax.lowering.target import Target
from exjax.passes.blocks import matching_modules, repeated_blocks
from exjax.passes.scan.rolling import scan_blocks
from exjax.runtime.sharding.rules import Rules, weight_shardings
from exjax_ir.arrays import to_dtype
from exjax_ir.errors import InputError, warn
from exjax_ir.program import DEFAULT_METHOD, Program, check_is_program
from exjax_ir.stacks import members
from exjax_kernels.dtypes import FLOATS
from exjax_kernels.registry import Ability, Registry

Remat = bool | str | Sequence[str] | Callable[..., Any]


def pure_target(
    program: Program,
    precision: str,
    registry: Registry | None,
    platform: str | None,
    trainable: bool,
    native: bool,
    dtype: Any,
    remat: Remat,
    forward_derivative: bool,
    mesh: jax.sharding.Mesh | None,
    rules: Rules | None,
) -> Target:
    """Kernels know a platform by the name that its devices give, which is "gpu" for every vendor's."""
    check_is_program(program)
    shardings = None if mesh is None and rules is None else weight_shardings(program, mesh, rules)
    platform = platform or (shardings.mesh.local_devices[0].platform if shardings else jax.default_backend())
    if platform not in ("cpu", "gpu", "cuda", "rocm", "tpu", jax.default_backend()):
        raise InputError(f"a platform is one of cpu, cuda, rocm and tpu, not {platform!r}")
    for name, flag in {"trainable": trainable, "forward_derivative": forward_derivative}.items():
        if not isinstance(flag, bool):
            raise InputError(f"{name}= must be True or False, not {flag!r}")
    if remat is not False and not trainable:
        raise InputError("remat= saves memory in a gradient, and trainable=False has none; leave one of them out")
    platform, needs = "gpu" if platform in ("cuda", "rocm") else platform, Ability.ALL if trainable else Ability.BATCH
    options = {
        "dtype": _floating(dtype),
        "checkpointed": frozenset(_checkpointed(program, remat)),
        "policy": jax.checkpoint_policies.nothing_saveable if remat is True else remat if callable(remat) else None,
        "forward_derivative": forward_derivative,
        "shardings": shardings,
    }
    if shardings:  # which native code cannot follow
        native, needs = False if native is True else native, needs | Ability.SHARD
    return make_target(registry, platform, precision, native, needs=needs, delegates=False, **options)


def methods_of_modes(program: Program) -> list[str]:
    has_both = {program.name, *program.methods} >= {DEFAULT_METHOD, TRAINING_METHOD}
    return [DEFAULT_METHOD, TRAINING_METHOD] if has_both else [program.name]


def as_it_runs(program: Program, target: Target, scan: bool) -> tuple[Program, Target]:
    """With `scan`, the program's scanned form, over stacked weights, if any blocks are alike."""
    if not isinstance(scan, bool):
        raise InputError(f"scan= must be True or False, not {scan!r}")
    if scan and not target.is_trainable:
        raise InputError("scan= stacks weights as PyTorch holds them, and trainable=False packs each; leave one out")
    scanned = _scanned(program, target) if scan else None
    if scanned:
        return scanned, replace(target, shardings=target.shardings and _with_stacks(target.shardings, scanned))
    if target.policy and not target.checkpointed:
        advice = 'name modules with a pattern, as in remat="encoder.*"'
        warn(f"remat= saves nothing, since the program has no repeated blocks; {advice}")
    return program, target


def _scanned(program: Program, target: Target) -> Program | None:
    """Both modes and their overloads get the same stacks, so that one set of parameters serves them all."""
    methods = program.name, *methods_of_modes(program)
    names = list(dict.fromkeys(name for method in methods for name in (method, *program.method(method).call.overloads)))
    for name in names:
        check_writes(program.method(name), target)
    if not (scanned := scan_blocks(program, target, names)):
        warn("scan=True has no effect, since the program has no run of blocks that are alike and numbered in order")
    return scanned


def _with_stacks(shardings: Shardings, scanned: Program) -> Shardings:
    """A stack is split as each of its weights would be."""
    firsts = {
        name: next(members(name), "") for method in (scanned, *scanned.methods.values()) for name in method.weights
    }
    stacks = {
        name: PartitionSpec(None, *shardings.specs[first]) for name, first in firsts.items() if first in shardings.specs
    }
    return replace(shardings, specs={**stacks, **shardings.specs})


def _floating(dtype: Any) -> np.dtype | None:
    try:
        if dtype is None or to_dtype(dtype) in FLOATS:
            return None if dtype is None else to_dtype(dtype)
    except (TypeError, ValueError):
        pass
    raise InputError(f"dtype= must be bfloat16, float16, float32 or float64, not {dtype!r}")


def _is_policy(remat: Remat) -> bool:
    """A policy takes a primitive and any of its parameters. A function that makes policies does not."""
    if not callable(remat):
        return False
    try:
        inspect.signature(remat).bind(jax.lax.dot_general_p, None, None, dimension_numbers=None)
    except TypeError:
        raise InputError(
            f"remat={getattr(remat, '__name__', remat)} is no policy of jax.checkpoint, which is called as "
            "policy(primitive, *operands, **params). If it makes one, call it first"
        ) from None
    return True


def _checkpointed(program: Program, remat: Remat) -> Iterable[str]:
    if remat is True or _is_policy(remat):
        return repeated_blocks(program.graph)
    patterns = () if remat is False else [remat] if isinstance(remat, str) else remat
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        kinds = "True, False, a policy of jax.checkpoint, a pattern of module paths or a list of them"
        raise InputError(f"remat= must be {kinds}, not {remat!r}")
    return matching_modules(program.graph, patterns) if patterns else ()
