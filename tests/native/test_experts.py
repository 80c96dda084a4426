"""Linear layers on groups of rows, each with its own matrix, in every format."""

from dataclasses import replace

import numpy as np

from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.layers.experts import Experts
from exjax_kernels.native.layers.linear import LinearLayer, LinearLayers, linear_packing
from tests.native import references
from tests.native.examples import examples
from tests.native.formats import draw_for_matrix, draw_weight, packed
from tests.native.harness import assert_close
from tests.native.test_products import draw_input

FORMATS = {
    "floats": ["float32", "halves", "narrow", "bfloat16 pairs"],
    "integers": ["rounded int4", "rounded int8", *(f"{bits} bits" for bits in range(2, 7))],
}


def draw_ends(draw, rows, experts):
    kind = draw.one_of("routed", "one group", "rows left over", "any numbers")
    if kind == "any numbers":
        return draw.rng.choice([-(2**31), -1, 2**31 - 1, *range(rows + 3)], experts)
    if kind == "one group":
        return np.where(np.arange(experts) < draw.integer(0, experts - 1), 0, rows)
    chances = draw.rng.dirichlet(np.ones(experts + (kind == "rows left over")))
    return draw.rng.multinomial(rows, chances).cumsum()[:experts]


def grouped_product(x, stack, ends):
    sums, start = np.zeros((len(x), stack.shape[1])), 0
    for matrix, end in zip(stack, ends):
        stop = min(max(start, end), len(x))
        sums[start:stop], start = references.product(x[start:stop], matrix.T), stop
    return sums


@examples(6, over=list(FORMATS))
def test_experts(draw, kind):
    format = draw.one_of(*FORMATS[kind])
    rows, experts = draw.size(draw.one_of(130, 12)), draw.one_of(3, 1, 2, 5, 17)
    widths, products = draw.sizes(draw.one_of(1, 1, 1, 2), 5 * draw.lanes, 1), draw.one_of(1, 1, 2)
    ends, layers, expected = draw_ends(draw, rows, experts), [], []
    with draw.running():
        microkernel, depth = draw_for_matrix(draw, format)
        x, input_scales, floats = draw_input(draw, microkernel, format, rows, depth)
        packing = linear_packing(draw.cpu, [(width, depth) for width in widths] * products, gated=products == 2)
        packing = replace(packing, groups=experts)
        for width in widths:
            stacks = [draw_weight(draw, microkernel, (experts * width, depth)) for _ in range(products)]
            epilogue, extras = draw.epilogue((rows, width), products)
            arrays = [packed(microkernel, packing, arrays) for arrays, _ in stacks]
            layers.append(LinearLayer(width, arrays, Finish([None] * products, epilogue, extras)))
            sums = [grouped_product(floats, stack.reshape(experts, width, depth), ends) for _, stack in stacks]
            expected.append(references.epilogue(epilogue, *sums, *extras))
        linear = LinearLayers(layers, packing, microkernel, input_scales)
        results = Experts(linear, ends.astype(np.int32))(draw.cpu, x)
    for result, reference in zip(results, expected, strict=True):
        assert_close(result, reference)
