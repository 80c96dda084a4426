"""Linear layers, with weights of any format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class LinearLayer:
    """One result of `linear`: the `finish` of `x @ weight.T`, for one weight or for the two of a gated layer.

    A weight is packed: an array, or a sequence of it and its scales and zero points.
    """

    columns: int
    weights: Sequence[Any]
    finish: Finish


def linear_packing(cpu: Cpu, shapes: Sequence[Shape], *, gated: bool = False) -> Panels:
    """For all the weights (N, K) of one call, and any input. With `gated`, each epilogue takes two products."""
    return Panels(panel_width(cpu, [shape[0] for shape in shapes], 2 if gated else 1))


def linear(
    cpu: Cpu,
    x: Any,
    layers: Sequence[LinearLayer],
    packing: Panels,
    microkernel: Microkernel = FLOAT32,
    input_scales: Any = None,
) -> list[jax.Array]:
    """Layers that read one input (..., K), in one launch. Their weights are in `microkernel.packings(packing)`."""
    if len({len(part) for layer in layers for part in (layer.weights, layer.finish.biases)}) != 1:
        raise ValueError("Every layer needs the same number of weights, and a bias or None for each")
    outputs = tuple(layer.finish.output((*x.shape[:-1], layer.columns)) for layer in layers)
    kernel = Product(*microkernel.parts(cpu, Matrix(shape_of(x)), packing.width), outputs, cpu=cpu)
    arrays = x, input_scales, [layer.weights for layer in layers], [layer.finish.arrays for layer in layers]
    return launch(kernel, *jax.tree.leaves(arrays))
