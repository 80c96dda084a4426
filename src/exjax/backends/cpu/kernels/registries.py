"""Where the CPU's kernels are registered, and the layouts and conditions that several of them have."""

from collections.abc import Callable
from typing import Any

import numpy as np

from exjax.backends.cpu.layouts import channels_last
from exjax_ir.graph import Node
from exjax_kernels.registry import Ability, Declared, Function, Registry, kernel

FOR_INFERENCE, FOR_TRAINING = Registry(), Registry()


def native(
    *ops: str, layout: Callable[[Node], Declared], condition: Callable[[Node], bool]
) -> Callable[[Function], Function]:
    """XLA cannot see into a call of native code, so it can only repeat it for `vmap`."""
    abilities = Ability.BATCH
    return kernel(
        *ops, registry=FOR_INFERENCE, variant="native", layout=layout, condition=condition, abilities=abilities
    )


def logical(node: Node) -> Declared:
    return {}, ()


def in_nhwc(argument: str) -> Callable[[Node], Declared]:
    """A layout in which this argument and the result are images with their channels last."""
    return lambda node: ({argument: channels_last(4)}, channels_last(4))


def is_nhwc(node: Node) -> bool:
    """Whether its input has that order already. A pool or a norm alone would not pay for moving the channels."""
    return node.tensors[0].tensor.dim_order == channels_last(4)


def on_float32(test: Callable[[Node], Any] = lambda node: True, *others: np.dtype) -> Callable[[Node], bool]:
    """A condition, for nodes whose numbers are all known and whose tensors are float32 or `others`, and not empty."""

    def condition(node: Node) -> bool:
        types = [value.tensor for value in (*node.tensors, *node.outputs) if value is not node.args.get("attn_mask")]
        fits = bool(node.outputs) and all(
            type.dtype in (np.float32, *others) and type.rank and 0 not in type.shape for type in types
        )
        return fits and len(node.inputs) == len(node.tensors) and bool(test(node))

    return condition
