"""The ops that prepare weights, in NumPy. They run once, and XLA would take longer to compile them than they take."""

import numpy as np

from exjax_ir.op_def import ops_with
from exjax_ir.traits import Trait
from exjax_kernels.registry import Registry
from exjax_kernels.xla.nn.convolution import fold_batch_norm
from exjax_kernels.xla.shape.dim_orders import reorder
from exjax_kernels.xla.shape.views import permutation

host_registry = Registry()
host_registry.register("exjax.reorder", host=True)(reorder)
host_registry.register("aten.reshape.default", host=True)(lambda self, shape: self.reshape(shape))
host_registry.register("aten.stack.default", host=True)(lambda tensors, dim: np.stack(tensors, dim))
host_registry.register("exjax.fold_batch_norm", host=True)(fold_batch_norm)
host_registry.register(*ops_with(Trait.PERMUTE), host=True)(
    lambda self, ctx, **_: self.transpose(permutation(ctx.node))
)


@host_registry.register("aten.chunk.default", host=True)
def chunk(self: np.ndarray, chunks: int, dim: int) -> list[np.ndarray]:
    size = -(-self.shape[dim] // chunks)
    return np.split(self, range(size, self.shape[dim], size), dim) if size else [self] * chunks
