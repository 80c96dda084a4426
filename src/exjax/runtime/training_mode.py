"""Telling a user who has forgotten `model.eval()`."""

from exjax.runtime.calling.randomness import is_dropout
from exjax_ir.errors import some_of, warn
from exjax_ir.graph import Node
from exjax_ir.program import Program

_UPDATE_STATISTICS = (
    "exjax.running_statistics",
    "aten._native_batch_norm_legit_functional.default",
    "aten._batch_norm_with_update_functional.default",
)
_NAMED = 3


def warn_of_training(program: Program) -> None:
    found = [(kind, node) for node in program.graph.walk() if (kind := _kind(node))]
    places = list(dict.fromkeys(f"{kind} {_place(node)}" for kind, node in found))
    if places:
        message = (
            f"the model was exported in training mode, so its answers differ from call to call or with the batch: "
            f"{some_of(places, _NAMED)}. For inference, call model.eval() before the export"
        )
        warn(message)


def updates_statistics(node: Node) -> bool:
    return node.op in _UPDATE_STATISTICS and bool(node.args.get("training", True))


def _kind(node: Node) -> str:
    if updates_statistics(node):
        return "instance norm" if node.args.get("per_instance") else "batch norm"
    return "dropout" if is_dropout(node) else ""


def _place(node: Node) -> str:
    return f"`{node.source.module}`" if node.source.module else f"at {str(node.source) or node.name}"
