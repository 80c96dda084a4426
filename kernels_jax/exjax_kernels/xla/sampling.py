"""Random tensors. They have PyTorch's distributions, but come from JAX's generator."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from exjax_kernels.context import Context
from exjax_kernels.dtypes import Operand, cast, compute_type, index_dtype, is_inexact, result_type, widen
from exjax_kernels.registry import kernel

Shape = Sequence[int]
DType = np.dtype | None


def _unit_uniform(key: Array, shape: Shape, dtype: np.dtype) -> Array:
    if dtype.kind == "c":
        return lax.complex(*random.uniform(key, (2, *shape), jnp.finfo(dtype).dtype))
    # JAX draws a narrow float from few bits. Rounding a wider one can give 1, which is outside [0, 1).
    drawn = cast(random.uniform(key, shape, compute_type(dtype)), dtype)
    return jnp.where(drawn == 1, 0, drawn)


def _unit_normal(key: Array, shape: Shape, dtype: np.dtype) -> Array:
    return cast(random.normal(key, shape, compute_type(dtype)), dtype)


def _register(name: str, draw: Callable[[Array, Shape, np.dtype], Array]) -> None:
    @kernel(f"aten.{name}.default", f"aten.{name}.generator")
    def new(size: Shape, ctx: Context, dtype: DType = None) -> Array:
        return draw(ctx.next_key(), size, np.dtype(np.float32 if dtype is None else dtype))

    @kernel(f"aten.{name}_like.default", f"aten.{name}_like.generator")
    def like(self: Array, ctx: Context, dtype: DType = None) -> Array:
        return new(self.shape, ctx, self.dtype if dtype is None else dtype)


_register("rand", _unit_uniform)
_register("randn", _unit_normal)


@kernel("aten.uniform.default")
def uniform(self: Array, ctx: Context, from_: float = 0.0, to: float = 1.0) -> Array:
    low = from_ * (1 + 1j) if jnp.iscomplexobj(self) else from_
    drawn = cast(low + (to - from_) * _unit_uniform(ctx.next_key(), self.shape, compute_type(self.dtype)), self.dtype)
    return jnp.where(drawn == to, low, drawn)


@kernel(*(f"aten.normal.{mean}_{std}" for mean in ("Tensor", "float") for std in ("Tensor", "float")))
def normal(mean: Operand, std: Operand, ctx: Context, size: Shape = (), dtype: DType = None) -> Array:
    dtype = result_type(mean, std, 1.0) if dtype is None else dtype
    ctx.check(std >= 0, "the standard deviation must not be negative")  # type: ignore[operator]
    shape = jnp.broadcast_shapes(size, jnp.shape(mean), jnp.shape(std))
    return lax.stop_gradient(cast(mean + std * _unit_normal(ctx.next_key(), shape, compute_type(dtype)), dtype))


@kernel("aten.normal_functional.default")
def normal_like(self: Array, ctx: Context, mean: float = 0.0, std: float = 1.0) -> Array:
    return normal(mean * (1 + 1j) if jnp.iscomplexobj(self) else mean, std, ctx, self.shape, self.dtype)


def _draw(sampler: Callable[..., Array], like: Array, ctx: Context) -> Array:
    return sampler(ctx.next_key(), like.shape, compute_type(like.dtype) if is_inexact(like.dtype) else np.float32)


@kernel("aten.cauchy.default")
def cauchy(self: Array, ctx: Context, median: float = 0.0, sigma: float = 1.0) -> Array:
    return cast(median + sigma * _draw(random.cauchy, self, ctx), self.dtype)


@kernel("aten.exponential.default")
def exponential(self: Array, ctx: Context, lambd: float = 1.0) -> Array:
    # Never 0: Gumbel noise is the logarithm of this, and samplers divide by it.
    drawn = _draw(random.exponential, self, ctx)
    return cast(jnp.maximum(drawn, jnp.finfo(drawn.dtype).epsneg) / lambd, self.dtype)


@kernel("aten.log_normal.default")
def log_normal(self: Array, ctx: Context, mean: float = 1.0, std: float = 2.0) -> Array:
    return cast(jnp.exp(mean + std * _draw(random.normal, self, ctx)), self.dtype)


@kernel("aten.geometric.default")
def geometric(self: Array, p: float, ctx: Context) -> Array:
    return cast(jnp.floor(_draw(random.exponential, self, ctx) / -math.log1p(-p)) + 1, self.dtype)


@kernel("aten.bernoulli.default", "aten.bernoulli.Tensor", "aten.bernoulli.p")
def bernoulli(self: Array, ctx: Context, p: Array | float | None = None) -> Array:
    p = self if p is None else p
    ctx.check((p >= 0) & (p <= 1), "a probability must lie between 0 and 1")
    return cast(_draw(random.uniform, self, ctx) < p, self.dtype)


@kernel("aten.poisson.default")
def poisson(self: Array, ctx: Context) -> Array:
    ctx.check(self >= 0, "the rate of a Poisson distribution must not be negative")
    return cast(random.poisson(ctx.next_key(), lax.stop_gradient(widen(self)), dtype=index_dtype()), self.dtype)


@kernel("aten.binomial.default")
def binomial(count: Array, prob: Array, ctx: Context) -> Array:
    n, p = lax.stop_gradient((widen(count), widen(prob)))
    return cast(random.binomial(ctx.next_key(), n, p, dtype=n.dtype), count.dtype)


@kernel("aten._standard_gamma.default")
def standard_gamma(self: Array, ctx: Context) -> Array:
    drawn = random.gamma(ctx.next_key(), widen(self), dtype=compute_type(self.dtype))
    return jnp.maximum(cast(drawn, self.dtype), jnp.finfo(self.dtype).tiny)


@kernel("aten._sample_dirichlet.default")
def sample_dirichlet(self: Array, ctx: Context) -> Array:
    drawn, limits = random.dirichlet(ctx.next_key(), widen(self), dtype=compute_type(self.dtype)), jnp.finfo(self.dtype)
    return jnp.clip(cast(drawn, self.dtype), limits.tiny, 1 - limits.epsneg)


@kernel("aten.randint.default", "aten.randint.generator", "aten.randint.low", "aten.randint.low_generator")
def randint(high: Operand, size: Shape, ctx: Context, low: int = 0, dtype: DType = None) -> Array:
    ctx.check(low < high, f"the upper bound {{}} must exceed the lower bound {low}", high)  # type: ignore[operator]
    # Bounds that fit in 32 bits are drawn in 32, so that the draw is the same with x64 on and off.
    fits = all(isinstance(bound, int) and -(2**31) <= bound < 2**31 for bound in (low, high))
    drawn = np.dtype(np.int32) if fits else index_dtype()
    result = random.randint(ctx.next_key(), size, cast(low, drawn), cast(high, drawn), drawn)
    return cast(result, index_dtype() if dtype is None else dtype)


@kernel("aten.randint_like.default", "aten.randint_like.generator")
@kernel("aten.randint_like.Tensor", "aten.randint_like.Tensor_generator")
@kernel("aten.randint_like.low_dtype", "aten.randint_like.low_generator_dtype")
def randint_like(self: Array, high: Operand, ctx: Context, low: int = 0, dtype: DType = None) -> Array:
    return randint(high, self.shape, ctx, low, self.dtype if dtype is None else dtype)


@kernel("aten.random.default", "aten.random.from", "aten.random.to")
def random_integers(self: Array, ctx: Context, from_: int = 0, to: int | None = None) -> Array:
    """Without `to`, up to the end of the integers that the dtype holds without a gap."""
    if to is None and self.dtype == np.bool_:
        to = 2
    elif to is None:
        largest = 2 ** (jnp.finfo(self.dtype).nmant + 1) if is_inexact(self.dtype) else jnp.iinfo(self.dtype).max
        to = min(largest + 1, jnp.iinfo(index_dtype()).max)
    return randint_like(self, to, ctx, from_)


@kernel("aten.randperm.default", "aten.randperm.generator")
def randperm(n: int, ctx: Context, dtype: DType = None) -> Array:
    return cast(random.permutation(ctx.next_key(), lax.iota(np.int32, n)), index_dtype() if dtype is None else dtype)


@kernel("aten.multinomial.default")
def multinomial(self: Array, num_samples: int, ctx: Context, replacement: bool = False) -> Array:
    weights = lax.stop_gradient(widen(self))
    ctx.check((weights >= 0) & jnp.isfinite(weights), "a probability is negative, infinite or NaN")
    ctx.check(weights.sum(-1) > 0, "the probabilities add up to 0")
    if not replacement:
        # The order in which exponential clocks with these rates ring is a draw without replacement.
        scores = jnp.log(weights) + random.gumbel(ctx.next_key(), weights.shape, weights.dtype)
        return cast(lax.top_k(scores, num_samples)[1], index_dtype())
    # A parallel sum need not rise steadily, and must stay level over an impossible class.
    totals = lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights, -1), 0), self.ndim - 1)
    drawn = (1 - random.uniform(ctx.next_key(), (*self.shape[:-1], num_samples), weights.dtype)) * totals[..., -1:]
    search = jax.vmap(jnp.searchsorted) if self.ndim == 2 else jnp.searchsorted
    return cast(search(totals, drawn), index_dtype())
