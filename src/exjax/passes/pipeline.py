"""The order of the passes."""

from collections.abc import Callable, Sequence

from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.canonicalize.decompose import decompose
from exjax.passes.canonicalize.items import keep_items_on_device
from exjax.passes.constants import fold_constants
from exjax.passes.fuse.attention import group_queries
from exjax.passes.fuse.batch_norm import fold_batch_norm
from exjax.passes.fuse.precision import lower_precision
from exjax.passes.fuse.quantized import fuse_quantized
from exjax.passes.layout.dim_orders import assign_dim_orders
from exjax.passes.partition import inline_delegates, partition
from exjax_ir.errors import InputError, SpecViolationError
from exjax_ir.program import Program

Pass = Callable[[Program, Target], Program]


def check_supported(program: Program, target: Target) -> Program:
    target.check_supported(program.graph)
    return program


# These leave every weight as PyTorch holds it.
CANONICAL: tuple[Pass, ...] = (inline_delegates, decompose, keep_items_on_device, remove_dead_code, check_supported)
TO_JAX: tuple[Pass, ...] = (*CANONICAL, group_queries, lower_precision, assign_dim_orders)
COMPILE: tuple[Pass, ...] = (
    *CANONICAL,
    fuse_quantized,
    fold_batch_norm,
    group_queries,
    lower_precision,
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
        try:
            program = apply(program, target)
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            # Passes trust that a node's arguments and results fit its op, which a damaged file need not respect.
            raise SpecViolationError(
                f"an op does not fit its arguments or results ({type(error).__name__} in {apply.__name__}: {error}); "
                "if the program comes from a file, export or copy it again"
            ) from error
        after_each_pass(program)
    return program
