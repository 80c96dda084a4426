"""Linear layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from exjax_kernels.native.gemm.driver import Product
from exjax_kernels.native.gemm.epilogue import IDENTITY, Epilogue
from exjax_kernels.native.gemm.packing import Panels
from exjax_kernels.native.gemm.rows import Matrix
from exjax_kernels.native.gemm.store import Finish
from exjax_kernels.native.gemm.tiles import panel_width
from exjax_kernels.native.language.kernel import Shape
from exjax_kernels.native.runtime.cpu import Cpu
from exjax_kernels.native.runtime.launch import launch


@dataclass(frozen=True)
class Layer:
    """One result of `linear`: the epilogue of `x @ weight.T + bias` for each weight, and then of the extras."""

    columns: int
    weights: Sequence[Any]
    biases: Sequence[Any]
    epilogue: Epilogue = IDENTITY
    extras: Sequence[Any] = ()

    @property
    def finish(self) -> Finish:
        return Finish(self.biases, self.epilogue, self.extras)


def linear_packing(cpu: Cpu, shapes: Sequence[Shape], *, gated: bool = False) -> Panels:
    """For all the weights (N, K) of one call, and any input. `gated` says that two of them meet in one epilogue."""
    return Panels(panel_width(cpu, [shape[0] for shape in shapes], 2 if gated else 1))


def linear(cpu: Cpu, x: Any, layers: Sequence[Layer], packing: Panels) -> list[jax.Array]:
    """Layers that read one input (..., K), in one launch. Each has one weight, or each has two."""
    if len({len(part) for layer in layers for part in (layer.weights, layer.biases)}) != 1:
        raise ValueError("Every layer needs the same number of weights, and a bias or None for each")
    *batch, _ = x.shape
    outputs = [layer.finish.output((*batch, layer.columns)) for layer in layers]
    operands = [array for layer in layers for array in (*layer.weights, *layer.finish.arrays)]
    return launch(Product(Matrix(tuple(x.shape)), packing.width, tuple(outputs), cpu=cpu), x, *operands)
