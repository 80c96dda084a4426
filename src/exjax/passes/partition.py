"""Gather nodes into delegates, each of which becomes one `jax.jit`."""

from collections import defaultdict

from exjax.lowering.target import Target
from exjax.passes.rewrite import gather
from exjax_ir.graph import DELEGATE, Node
from exjax_ir.program import Program
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType


def partition(program: Program, target: Target) -> Program:
    """Each node goes to its earliest stage, which gives the fewest delegates. Odd stages run on the host."""
    if not target.delegates:
        return program
    stage_of: dict[Node | None, int] = {None: 0}
    stages: dict[int, list[Node]] = defaultdict(list)
    for node in program.graph.nodes:
        stage = max((stage_of[value.node] for value in node.inputs), default=0)
        on_host = target.needs_host(node)
        if on_host or not _is_bookkeeping(node):
            stage += stage % 2 != on_host
        stage_of[node] = stage
        stages[stage].append(node)

    def name(stage: int) -> str | None:
        stays_outside = stage % 2 or all(map(_is_bookkeeping, stages[stage]))
        return None if stays_outside else f"delegate.{stage // 2}"

    return gather(program, DELEGATE, [(name(stage), stages[stage]) for stage in sorted(stages)])


def _is_bookkeeping(node: Node) -> bool:
    """Arithmetic on sizes, which runs in Python wherever it stands."""
    makes_tensor = any(isinstance(type, TensorType) for type in node.types)
    return not makes_tensor and (not node.tensors or node.has(Trait.SIZE))
