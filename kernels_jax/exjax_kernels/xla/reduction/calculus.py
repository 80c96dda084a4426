"""Differences, integrals and covariances of sampled data."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from exjax_kernels.context import Context
from exjax_kernels.dtypes import Operand, cast, float_type, promote, result_type
from exjax_kernels.registry import kernel
from exjax_kernels.xla.pointwise.arithmetic import add, div, mul, sub
from exjax_kernels.xla.pointwise.comparison import clamp
from exjax_kernels.xla.reduction.reductions import Dims, total
from exjax_kernels.xla.reduction.scans import cumsum
from exjax_kernels.xla.tables import aten

_MOST_UNROLLED = 4


@kernel("aten.diff.default")
def diff(self: Array, n: int = 1, dim: int = -1, prepend: Array | None = None, append: Array | None = None) -> Array:
    if n == 0:
        return self
    x = jnp.concatenate(promote(*(x for x in (prepend, self, append) if x is not None)), dim)
    if n <= _MOST_UNROLLED or x.shape[dim] == 0:
        return jnp.diff(x, n, dim)
    # A loop keeps its shape, so each step leaves one more element at the end that means nothing.
    x = lax.fori_loop(0, n, lambda _, x: jnp.diff(x, axis=dim, append=jnp.zeros((), x.dtype)), x)
    return lax.slice_in_dim(x, 0, max_dim(x.shape[dim] - n, 0), axis=dim % x.ndim)


def _neighbours(x: Array, dim: int) -> tuple[Array, Array]:
    before = (slice(None),) * (dim % x.ndim)
    return x[*before, :-1], x[*before, 1:]


def _doubled_areas(y: Array, x: Array | None, dx: Operand, dim: int) -> Array:
    if x is not None:
        shape = [-1 if axis == dim % y.ndim else 1 for axis in range(y.ndim)] if x.ndim == 1 and x.size else None
        x = x.reshape(shape or (1,) * (y.ndim - x.ndim) + x.shape)
        dx = sub(*reversed(_neighbours(x, dim % y.ndim)))
    return mul(add(*_neighbours(y, dim)), dx)


@kernel(*aten("trapezoid.x,dx trapz.x,dx"))
def trapezoid(y: Array, x: Array | None = None, dx: Operand = 1, dim: int = -1) -> Array:
    if y.shape[dim] == 0:
        return total(y, dim, dtype=y.dtype)
    if x is None:
        return mul(sub(total(y, dim), mul(add(jnp.take(y, 0, dim), jnp.take(y, -1, dim)), 0.5)), dx)
    return div(total(_doubled_areas(y, x, dx, dim), dim % y.ndim), 2)


@kernel("aten.cumulative_trapezoid.x", "aten.cumulative_trapezoid.dx")
def cumulative_trapezoid(y: Array, x: Array | None = None, dx: Operand = 1, dim: int = -1) -> Array:
    return div(cumsum(_doubled_areas(y, x, dx, dim), dim % y.ndim), 2)


def _weighted(f: Array, start: int, stop: int | None, *weights: Array) -> Array:
    """The weighted sum of each three neighbours in `f[..., start:stop]`."""
    part = f[..., start:stop]
    return mul(weights[0], part[..., :-2]) + mul(weights[1], part[..., 1:-1]) + mul(weights[2], part[..., 2:])


def _gradient(f: Array, spacing: Operand, edge_order: int) -> Array:
    """Along the last axis: the slope of the parabola through three neighbours, or at an end, of a line through two."""
    is_even = jnp.ndim(spacing) == 0
    steps = jnp.ones(f.shape[-1] - 1, f.dtype) if is_even else cast(jnp.diff(spacing), f.dtype)
    left, right = steps[:-1], steps[1:]
    span = left + right
    a, b, c = left * span, left * right, right * span
    if is_even:
        inner = (f[..., 2:] - f[..., :-2]) / 2
    else:
        inner = _weighted(f, 0, None, -right / a, (right - left) / b, left / c)
    if edge_order == 1:
        first, last = div(jnp.diff(f[..., :2]), steps[0]), div(jnp.diff(f[..., -2:]), steps[-1])
    else:
        first = _weighted(f, 0, 3, *(w[0] for w in (-(2 * left + right) / a, span / b, -left / c)))
        last = _weighted(f, -3, None, *(w[-1] for w in (right / a, -span / b, (2 * right + left) / c)))
    gradient = jnp.concatenate([first, inner, last], -1)
    return div(gradient, spacing) if is_even else gradient


@kernel(*aten("gradient.array,scalarint,scalararray,scalarrayint,scalarrayarray,tensorarray,tensorarrayint"))
def gradient(
    self: Array, spacing: Operand | Sequence[Operand] | None = None, dim: Dims = None, edge_order: int = 1
) -> list[Array]:
    dims = range(self.ndim) if dim is None else (dim,) if isinstance(dim, int) else dim
    spacings = spacing if isinstance(spacing, Sequence) else [1 if spacing is None else spacing] * len(dims)
    results = []
    for axis, step in zip(dims, spacings):
        f = cast(jnp.moveaxis(self, axis, -1), float_type(result_type(self, step)))
        results.append(jnp.moveaxis(_gradient(f, step, edge_order), -1, axis))
    return results


@kernel("aten.cov.default")
def cov(
    self: Array, ctx: Context, correction: int = 1, fweights: Array | None = None, aweights: Array | None = None
) -> Array:
    rows = jnp.atleast_2d(cast(self, float_type(self.dtype)))
    frequencies, reliabilities = (
        jnp.ones(rows.shape[1], rows.real.dtype) if w is None else cast(w, rows.real.dtype)
        for w in (fweights, aweights)
    )
    weights = frequencies * reliabilities
    ctx.check((frequencies >= 0) & (reliabilities >= 0), "the weights of a covariance cannot be negative")
    weight = total(weights)
    deviations = rows - total(rows * weights, 1, keepdim=True) / weight
    freedom = jnp.maximum(weight - correction * (1 if aweights is None else total(weights * reliabilities) / weight), 0)
    return (jnp.matmul(deviations, (deviations * weights).T.conj(), precision=ctx.precision) / freedom).squeeze()


@kernel("aten.corrcoef.default")
def corrcoef(self: Array, ctx: Context) -> Array:
    covariance = cov(self, ctx)
    if not covariance.ndim:
        return covariance / covariance
    deviations = jnp.sqrt(jnp.diagonal(covariance).real)
    result = covariance / deviations[:, None] / deviations
    if jnp.iscomplexobj(result):
        return lax.complex(clamp(result.real, -1, 1), clamp(result.imag, -1, 1))
    return clamp(result, -1, 1)
