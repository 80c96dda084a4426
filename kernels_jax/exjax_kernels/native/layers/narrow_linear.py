"""Linear layers with narrow weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from exjax_kernels.native.gemm.narrow.packing import Format, WordPanels
from exjax_kernels.native.gemm.narrow.product import LONGEST_SPAN, NarrowProduct
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.tiles import panel_width
from exjax_kernels.native.language.kernel import LINE, round_up
from exjax_kernels.native.layers.linear import Layer
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch


@dataclass(frozen=True)
class Plan:
    """What the layers of one call share, for any number of rows."""

    format: Format
    width: int
    span: int
    input_bits: int | None

    @property
    def weights(self) -> WordPanels:
        elements = 4 // self.format.dtype.itemsize
        return WordPanels(self.width, self.span // self.format.per_word * elements, elements)

    @property
    def parameters(self) -> Panels:
        return Panels(self.width)


def longest_span(depth: int, groups: int) -> int | None:
    """The most weights that the kernel sums between two changes of scale, if it can serve these groups."""
    span = LONGEST_SPAN if groups == 1 else math.gcd(depth // groups, LONGEST_SPAN)
    return None if span % LINE else span


def can_round(depth: int, groups: int, input_group: int) -> bool:
    """Whether the kernel can round its input in groups of this size."""
    return (
        0 < input_group <= LONGEST_SPAN
        and not input_group % LINE
        and (groups == 1 or not depth // groups % input_group)
    )


def plan(
    cpu: Cpu, format: Format, columns: Sequence[int], depth: int, input_bits: int | None = None, group: int = 0
) -> Plan:
    """With `input_bits`, the input is rounded to so many, with a step for each `group` of a row."""
    span = min(group or longest_span(depth, format.groups) or 0, round_up(depth, LINE))
    return Plan(format, panel_width(cpu, columns), span, input_bits)


def narrow_linear(
    cpu: Cpu, x: Any, layers: Sequence[Layer], parameters: Sequence[Any], plan: Plan, steps: Any = None
) -> list[jax.Array]:
    """Like `linear`. `parameters` has each weight's scales and zero points. A row is whole multiples of its `steps`."""
    *batch, _ = x.shape
    outputs = [layer.finish.output((*batch, layer.columns)) for layer in layers]
    operands = [array for layer in layers for array in (*layer.weights, *layer.finish.arrays)]
    sizes = plan.format, plan.width, plan.span, plan.input_bits, steps is not None
    given = [array for array in (x, steps, *operands, *parameters) if array is not None]
    return launch(NarrowProduct(tuple(x.shape), *sizes, tuple(outputs), cpu=cpu), *given)
