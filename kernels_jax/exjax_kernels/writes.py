"""Kernels of custom ops that write to their arguments. They return the new values after the op's own results."""

from collections.abc import Mapping
from typing import Any

import jax

from exjax_ir.errors import UnsupportedError
from exjax_ir.graph import MAY_WRITE, WRITES
from exjax_kernels.call import call_kernel
from exjax_kernels.context import Context
from exjax_kernels.registry import Kernel


def recorded_writes(args: Mapping[str, Any]) -> tuple[str, ...]:
    """The arguments whose new values a node gives."""
    return args.get(WRITES) or args.get(MAY_WRITE) or ()


def call_writing(kernel: Kernel, args: Mapping[str, Any], ctx: Context, count: int) -> list[Any]:
    """The `count` results of a node that records writes."""
    recorded = recorded_writes(args)
    given = {key: value for key, value in args.items() if key not in (WRITES, MAY_WRITE)}
    names = args.get(WRITES, ()) if kernel.writes is None else kernel.writes
    old, structure = jax.tree.flatten([given.get(name) for name in names])
    own = count - len(jax.tree.leaves([given[name] for name in recorded]))
    returned = call_kernel(kernel, given, ctx)
    results = [] if returned is None else jax.tree.leaves(returned, lambda leaf: leaf is None)
    if len(results) != own + len(old):
        raise UnsupportedError(
            f"the op writes {', '.join(f'`{name}`' for name in names) or 'nothing'}, so its kernel must return "
            f"{own + len(old)} values: its {own} results, and then the new value of each. It gave {len(results)}"
        )
    new = {**given, **dict(zip(names, jax.tree.unflatten(structure, results[own:])))}
    return [*results[:own], *jax.tree.leaves([new[name] for name in recorded])]
