"""The proof for one method, and the program for which it holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from exjax.lowering.target import Target
from exjax.passes.pipeline import CANONICAL, run_passes
from exjax.runtime.sizes.plan import Plan
from exjax.runtime.sizes.proof.analysis import Analysis
from exjax.runtime.sizes.proof.facts import Unproven
from exjax.runtime.sizes.proof.instrument import instrumented
from exjax.runtime.sizes.proof.outcome import Check, Proof, extended
from exjax.runtime.sizes.proof.step import Ledger
from exjax.runtime.sizes.rows import find_rows
from exjax.runtime.sizes.ties import tied
from exjax_ir.program import Program
from exjax_kernels.registry import users_kernels


def prove(program: Program, target: Target, pad: Mapping[str, Any], splits_batches: bool) -> tuple[Program, Proof]:
    """This comes before the passes that fuse, while each value can still be made an output."""
    program = run_passes(program, target, CANONICAL)
    unknown_ops = {kernel.name for kernel in users_kernels(target.registry)}
    analyzed = tied(program)
    plan = Plan(analyzed, pad, None, unknown_ops if splits_batches else None)
    symbols = tuple(plan.ladders)
    if not symbols or (len(symbols) == 1 and find_rows(analyzed, symbols[0], unknown_ops)):
        return program, Proof(symbols)
    inputs = list(analyzed.user_inputs.values())
    fills = {inputs[position]: fill for position, fill in plan.fills.items()}
    # A batch whose rows mix is left at its own size, so that the other dims can still be padded.
    inner = tuple(name for name, ladder in plan.ladders.items() if not ladder.is_batch)
    for attempt in dict.fromkeys([symbols, inner or symbols]):
        analysis = Analysis(analyzed, attempt, fills, unknown_ops)
        if not (refusal := _first_wrong_output(analysis, analyzed)):
            return _instrumented(program, attempt, inner, analysis.ledger)
    return program, Proof(attempt, refusal=refusal)


def _first_wrong_output(analysis: Analysis, program: Program) -> str | None:
    for index, output in enumerate(program.graph.outputs):
        try:
            analysis.require_right(output)
        except Unproven as failure:
            return f"output {index} depends on {failure.node!r}, which {failure.reason}"
    return None


def _instrumented(
    program: Program, symbols: tuple[str, ...], inner: tuple[str, ...], ledger: Ledger
) -> tuple[Program, Proof]:
    conditions = tuple((holds, f"at these sizes {why.node!r} {why.reason}") for holds, why in ledger.conditions.items())
    checks = tuple(Check(demand.extents, demand.last or 0) for demand in ledger.demands)
    lengths = tuple(dict.fromkeys(hiding.real for hidings in ledger.hidings.values() for hiding in hidings))
    proof = Proof(symbols, conditions, checks, lengths)
    return extended(program, instrumented(program.graph, ledger, lengths, inner), proof), proof
