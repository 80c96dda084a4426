"""Complex numbers and their parts."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.errors import UnsupportedError
from exjax_kernels.registry import kernel
from exjax_kernels.xla.tables import register_unary


@kernel("aten.complex.default")
def from_parts(real: Array, imag: Array) -> Array:
    if real.dtype not in (np.float32, np.float64):
        raise UnsupportedError(f"JAX has no complex type with {real.dtype} parts; cast them to float32")
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@kernel("aten.polar.default")
def polar(abs: Array, angle: Array) -> Array:
    return from_parts(abs * jnp.cos(angle), abs * jnp.sin(angle))


@kernel("aten.view_as_complex.default", "aten.view_as_complex_copy.default")
def view_as_complex(self: Array) -> Array:
    return from_parts(self[..., 0], self[..., 1])


def _angle(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return jnp.angle(x)
    return jnp.where(x < 0, math.pi, jnp.where(jnp.isnan(x), x, 0))


register_unary({"angle": _angle}, floating=True)
register_unary(
    {
        "conj _conj _conj_copy conj_physical _conj_physical": jnp.conj,
        "imag": jnp.imag,
        "real": jnp.real,
        "view_as_real view_as_real_copy": lambda x: jnp.stack([x.real, x.imag], -1),
        "_neg_view _neg_view_copy": jnp.negative,
        "resolve_conj resolve_neg": lambda x: x,
    }
)
