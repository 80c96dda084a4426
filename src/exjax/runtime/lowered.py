"""A program's methods as the passes leave them. This is what the cache keeps of a program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax

from exjax._support.memory import collector_paused
from exjax.lowering.target import Target
from exjax.runtime.sizes.proof.outcome import Proof
from exjax_ir.errors import UnsupportedError
from exjax_ir.program import Program

if TYPE_CHECKING:
    from exjax.runtime.sharding.meshes import Placement, Rules


@dataclass(frozen=True)
class LoweredMethod:
    """`proof` is what `pad=` rests on, and `placement` says where the method's arrays lie on a mesh."""

    program: Program
    proof: Proof
    placement: Placement | None


@collector_paused()
def lower_methods(
    program: Program, target: Target, pad: Mapping[str, Any], mesh: jax.sharding.Mesh | None, rules: Rules
) -> tuple[list[LoweredMethod], dict[str, str]]:
    """The methods that can run, with the program's own first, and the reason why each of the others cannot."""
    # A start from the cache reads the class above, and must not import the passes with it.
    from exjax.passes.pipeline import run_passes
    from exjax.runtime.sharding.meshes import lower_for_mesh

    target = replace(target, folded={})

    def lower(method: Program) -> LoweredMethod:
        proof = Proof()
        if pad:
            from exjax.runtime.sizes.proof.prove import prove

            method, proof = prove(method, target, pad, splits_batches=mesh is None)
        if mesh is None:
            lowered, placement = run_passes(method, target), None
        else:
            lowered, placement = lower_for_mesh(method, target, mesh, rules)
        return LoweredMethod(replace(lowered, methods={}), proof, placement)

    methods, refused = [lower(program)], {}
    for name in program.methods:
        try:
            methods.append(lower(replace(program.method(name), attachments={})))
        except UnsupportedError as error:
            refused[name] = error.args[0]
    return methods, refused
