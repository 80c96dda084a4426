"""More inputs like the example ones."""

import random
from collections.abc import Sequence
from typing import Any

from exjax.frontends import torch_private
from exjax.runtime.calling.structure import Binder
from exjax_ir.errors import InputError
from exjax_ir.program import Program
from exjax_ir.shape.check import check_sizes
from exjax_ir.shape.sizes import substitute
from exjax_ir.types import TensorType

_SPREAD = 16


def draw_inputs(program: Program, example: Sequence[Any], seed: int) -> Sequence[Any]:
    """New dynamic sizes, and elements drawn from the example's own, which keeps them in the model's domain."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    leaves = dict(zip(program.user_inputs, Binder(program)(example, {})))
    shapes = _draw_shapes(program, {name: getattr(leaf, "shape", leaf) for name, leaf in leaves.items()}, seed)
    drawn = {}
    for name, leaf in leaves.items():
        # Integers are often indices or offsets, whose order matters.
        if torch.is_tensor(leaf) and leaf.numel() and (leaf.is_floating_point() or shapes[name] != leaf.shape):
            drawn[id(leaf)] = leaf.detach().flatten()[torch.randint(leaf.numel(), shapes[name], generator=generator)]
    return torch_private.tree_map(lambda leaf: drawn.get(id(leaf), leaf), tuple(example))


def _draw_shapes(program: Program, example: dict[str, Any], seed: int) -> dict[str, Any]:
    """The example's own shapes, if no draw meets the export's guards."""
    generator = random.Random(seed)
    types = {name: value.type for name, value in program.user_inputs.items() if isinstance(value.type, TensorType)}
    sizes = check_sizes(program, example)
    for _ in range(100 if sizes else 0):
        values = {name: generator.randint(max(size - _SPREAD, 2), size + _SPREAD) for name, size in sizes.items()}
        shapes = example | {name: tuple(substitute(s, values) for s in type.shape) for name, type in types.items()}
        try:
            check_sizes(program, shapes)
        except InputError:
            continue
        return shapes
    return example
