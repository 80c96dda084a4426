"""The CPU's passes, in their order."""

from exjax.backends.cpu.fusion import fuse_layers
from exjax.backends.cpu.passes.gates import split_gated_layers
from exjax.backends.cpu.passes.halves import widen_halves
from exjax.backends.cpu.passes.linear import gather_linear_layers
from exjax.backends.cpu.passes.rms_norm import gather_rms_norms
from exjax.backends.cpu.passes.summed_products import gather_summed_products
from exjax.backends.cpu.passes.tied import share_packed_tables
from exjax.lowering.backend import Passes
from exjax.passes.canonicalize.dead_code import remove_dead_code
from exjax.passes.fuse.precision import lower_precision

# There is no `lower_precision` here. Native kernels multiply in float32, and `precision="bfloat16"` gains only by
# narrower weights in linear layers.
FOR_INFERENCE = Passes(
    fusion=[
        split_gated_layers,
        widen_halves,
        remove_dead_code,
        gather_linear_layers,
        gather_rms_norms,
        gather_summed_products,
        remove_dead_code,
        fuse_layers,
    ],
    layout=[share_packed_tables],
)
FOR_TRAINING = Passes(fusion=[lower_precision])
