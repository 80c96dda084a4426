"""Linear layers, with weights of any format."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from exjax_kernels.native.gemm.driver import Product
from exjax_kernels.native.gemm.microkernels.base import FLOAT32, Microkernel
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.rows import Matrix
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.gemm.tiles import panel_width
from exjax_kernels.native.language.kernel import Shape, shape_of
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch


class LinearLayer(NamedTuple):
    """The `finish` of `x @ weight.T`, for one weight or for the two of a gated layer.

    A weight is packed: an array, or a sequence of it and its tables.
    """

    columns: int
    weights: Sequence[Any]
    finish: Finish


def linear_packing(cpu: Cpu, shapes: Sequence[Shape], *, gated: bool = False) -> Panels:
    """For all the weights (N, K) of one call, and any input. With `gated`, each epilogue takes two products."""
    return Panels(panel_width(cpu, [shape[0] for shape in shapes], 2 if gated else 1))


class LinearLayers(NamedTuple):
    """Layers that read one input (..., K), in one launch. Their weights are in `microkernel.packings(packing)`.

    An input that was bytes has `input_scales`, one for each row.
    """

    layers: Sequence[LinearLayer]
    packing: Panels
    microkernel: Microkernel = FLOAT32
    input_scales: Any = None

    def __call__(self, cpu: Cpu, x: Any) -> list[jax.Array]:
        layers, rows = self.layers, x.shape[:-1]
        if len({len(part) for layer in layers for part in (layer.weights, layer.finish.biases)}) != 1:
            raise ValueError("Every layer needs the same number of weights, and a bias or None for each")
        outputs = tuple(layer.finish.output((*rows, layer.columns)) for layer in layers)
        kernel = Product(*self.microkernel.parts(cpu, Matrix(shape_of(x)), self.packing.width), outputs, cpu=cpu)
        scales = None if self.input_scales is None else self.input_scales.reshape(*rows, 1)
        arrays = x, scales, [layer.weights for layer in layers], [layer.finish.arrays for layer in layers]
        return launch(kernel, *jax.tree.leaves(arrays))
