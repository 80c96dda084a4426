"""Keep a custom backward only where it is needed and can run, and the mark of a lost one only where it refuses."""

from collections.abc import Sequence

from exjax.lowering.target import Target
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.patterns import Var, op
from exjax.passes.rewrite import Rewriter, Rules, rewrite
from exjax_ir.graph import Graph, Node, Value
from exjax_ir.program import Program
from exjax_ir.traits import Trait

CUSTOM_BACKWARD, LOST_BACKWARD = BACKWARDS = "exjax.custom_backward", "exjax.lost_backward"

rules = Rules()
# What a function's forward leaves around its results, since it runs without gradients.
_WITHOUT_GRADIENT = op(Trait.STOPS_GRADIENT, self=Var("result")), op("exjax.write_detached", value=Var("result"))


def prune_backwards(program: Program, target: Target) -> Program:
    pruned = rewrite(program, target, rules)
    return program if pruned is program else remove_dead_code(pruned, target)


@rules.on(op(LOST_BACKWARD, self=Var("result")))
def _prune_lost(b: Rewriter, node: Node, result: Value) -> Value | None:
    return None if _refuses(b.target) else result


@rules.on(op(CUSTOM_BACKWARD, outputs=Var("outputs")))
def _prune(b: Rewriter, node: Node, outputs: Sequence[Value]) -> Sequence[Value] | None:
    if b.target.is_trainable and _can_run(node.args["backward"], b.target):
        return None
    return [_without_backward(b, node, output) for output in outputs]


def _can_run(backward: Graph | None, target: Target) -> bool:
    return backward is not None and all(kernel and not kernel.host for kernel in map(target.select, backward.walk()))


def _without_backward(b: Rewriter, node: Node, output: Value) -> Value:
    inputs = node.args["inputs"]
    is_computed = output not in inputs  # a hook's output is its input
    if is_computed and output.node and output.node.definition.is_custom:
        return output  # the kernel of a custom op has a derivative of its own
    if not _refuses(b.target):
        matches = (pattern.match(output, b) for pattern in _WITHOUT_GRADIENT if is_computed)
        return next((match["result"] for match in matches if match), output)
    cause = f"the backward of {node.args['name']} has an op with no kernel, or one that needs the host"
    return b.add(LOST_BACKWARD, output.type, self=output, inputs=inputs, cause=cause)


def _refuses(target: Target) -> bool:
    return target.is_trainable and not target.forward_derivative
