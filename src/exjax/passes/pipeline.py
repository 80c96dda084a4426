"""The order of the passes. It is the same for every use of a program, but for those that the backend brings."""

import gc
import traceback
from collections.abc import Sequence

from exjax._support.process import begin_using_jax
from exjax.lowering.backend import Pass
from exjax.lowering.target import Target
from exjax.lowering.verifier import verify
from exjax.passes.arithmetic.choice import choose_arithmetic
from exjax.passes.attention import unify_attention
from exjax.passes.canonicalize.backwards import prune_backwards
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.canonicalize.decompose import decompose
from exjax.passes.canonicalize.delegates import inline_delegates
from exjax.passes.canonicalize.items import keep_items_on_device
from exjax.passes.canonicalize.positions import keep_positions_on_device
from exjax.passes.canonicalize.quantized import unify_quantization
from exjax.passes.canonicalize.storage import cast_stored_weights
from exjax.passes.checkpoints import gather_checkpoints
from exjax.passes.constants import fold_constants
from exjax.passes.fuse.batch_norm import fold_batch_norm
from exjax.passes.layouts import assign_layouts
from exjax.passes.mixed_precision import mix_precision
from exjax.passes.partition import partition
from exjax.passes.scan.closing import close_scans
from exjax.passes.scan.opening import open_scans
from exjax_ir.errors import ExjaxError, PassError, SpecViolationError
from exjax_ir.graph import Node
from exjax_ir.program import Program, check_is_program


def check_supported(program: Program, target: Target) -> Program:
    target.check_supported(program.graph)
    return program


# These leave every weight as PyTorch holds it.
CANONICAL: tuple[Pass, ...] = (
    inline_delegates,
    remove_dead_code,
    decompose,
    keep_items_on_device,
    unify_quantization,
    remove_dead_code,
    keep_positions_on_device,
    remove_dead_code,
    prune_backwards,
    check_supported,
)


def pipeline(target: Target) -> tuple[Pass, ...]:
    backend = target.backend.passes(target.needs)
    return (
        *CANONICAL,
        open_scans,
        mix_precision,
        cast_stored_weights,
        choose_arithmetic,
        fold_batch_norm,
        unify_attention,
        *backend.fusion,
        remove_dead_code,
        assign_layouts,
        *backend.layout,
        fold_constants,
        gather_checkpoints,
        close_scans,
        partition,
    )


def after_each_pass(program: Program) -> None:
    """Tests put the verifier here."""


def run_passes(program: Program, target: Target, passes: Sequence[Pass] | None = None) -> Program:
    """By default, the whole pipeline."""
    check_is_program(program)
    begin_using_jax()
    lowered = program
    for apply in pipeline(target) if passes is None else passes:
        try:
            lowered = apply(lowered, target)
        except Exception as error:
            if isinstance(error, ExjaxError | Warning | MemoryError) and not isinstance(error, SpecViolationError):
                raise
            raise _blame(program, apply, error) from error
        after_each_pass(lowered)
    # Where JAX meets a symbolic size it leaves a cycle that holds the whole stack, and with that the weights.
    gc.collect(1)
    return lowered


def _blame(program: Program, apply: Pass, error: Exception) -> ExjaxError:
    """Passes trust that each node fits its op. That is slow to check, so it is done only once one has failed."""
    try:
        verify(program)
    except SpecViolationError as fault:
        return SpecViolationError(f"{fault.args[0]}\nIf the program comes from a file, export or copy it again")
    # The outermost node that the pass had in hand.
    held = (item for frame, _ in traceback.walk_tb(error.__traceback__) for item in frame.f_locals.values())
    place = next((f" on {item!r}" for item in held if isinstance(item, Node)), "")
    return PassError(
        f"the pass {apply.__name__} failed{place} with {type(error).__name__}: {error}. The program passes the "
        "verifier, so this is a bug in exjax: please report it, with the model if you can"
    )
