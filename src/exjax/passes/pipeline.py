"""The order of the passes."""

from collections.abc import Callable, Sequence

from exjax.lowering.target import Target
from exjax.passes.batch_norm import fold_batch_norm
from exjax.passes.constants import fold_constants
from exjax.passes.dead_code import remove_dead_code
from exjax.passes.decompose import decompose
from exjax.passes.dim_orders import assign_dim_orders
from exjax.passes.items import keep_items_on_device
from exjax.passes.partition import inline_delegates, partition
from exjax_ir.errors import InputError
from exjax_ir.program import Program

Pass = Callable[[Program, Target], Program]


def check_supported(program: Program, target: Target) -> Program:
    target.check_supported(program.graph)
    return program


# These leave every weight as PyTorch holds it.
CANONICAL: tuple[Pass, ...] = (inline_delegates, decompose, keep_items_on_device, remove_dead_code, check_supported)
TO_JAX: tuple[Pass, ...] = (*CANONICAL, assign_dim_orders)
COMPILE: tuple[Pass, ...] = (
    *CANONICAL,
    fold_batch_norm,
    remove_dead_code,
    assign_dim_orders,
    fold_constants,
    partition,
)


def after_each_pass(program: Program) -> None:
    """Tests put the verifier here."""


def run_passes(program: Program, target: Target, passes: Sequence[Pass] = COMPILE) -> Program:
    if not isinstance(program, Program):
        raise InputError(f"expected a Program, from exjax.load or exjax.from_torch, not {type(program).__name__}")
    for apply in passes:
        program = apply(program, target)
        after_each_pass(program)
    return program
