"""The layers of quantization-aware training, before they are converted: observers, and learnt scales."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from exjax_ir.errors import UnsupportedError
from exjax_kernels.dtypes import canonical, cast, widen
from exjax_kernels.registry import kernel
from exjax_kernels.xla.channels_last import along
from exjax_kernels.xla.nn.normalization import other_axes
from exjax_kernels.xla.quantized.affine import fake_quantize, fake_quantize_with_mask
from exjax_kernels.xla.tables import only_tangent

_SMALLEST_SCALE = float(np.float32(6.1e-5))
_SCALE_OF_NO_RANGE = 0.1


@kernel("aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default")
def fake_quantize_if(
    self: Array, scale: Array, zero_point: Array, fake_quant_enabled: Array, quant_min: int, quant_max: int
) -> tuple[Array, Array]:
    result, mask = fake_quantize_with_mask(self, scale, zero_point, quant_min, quant_max)
    enabled = fake_quant_enabled.reshape(()) != 0
    return jnp.where(enabled, result, self), mask | ~enabled


def _scale_and_zero_point(
    low: Array, high: Array, quant_min: int, quant_max: int, symmetric: bool
) -> tuple[Array, Array]:
    """The scale and the zero point that cover a range, and 0."""
    wide, steps = canonical(np.float64), quant_max - quant_min
    is_centred = symmetric & (low < 0) & (high > 0)
    step = cast(jnp.maximum(-low / (steps // 2 + 1), high / (steps // 2)), wide)
    low = cast(jnp.where(is_centred, cast(-step * (steps // 2 + 1), low.dtype), jnp.minimum(low, 0)), wide)
    high = cast(jnp.where(is_centred, cast(step * (steps // 2), high.dtype), jnp.maximum(high, 0)), wide)
    scale = (high - low) / steps
    scale = jnp.where(jnp.isinf(1 / cast(scale, np.float32)), _SCALE_OF_NO_RANGE, scale)
    # A scale that is raised stretches the range with it, so the zero point stays.
    is_low_nearer = abs(quant_min) - low / scale < abs(quant_max) + high / scale
    zero_point = jnp.where(is_low_nearer, quant_min - low / scale, quant_max - high / scale)
    zero_point = jnp.where(is_centred, (quant_min + quant_max) / 2, zero_point)
    return jnp.maximum(scale, _SMALLEST_SCALE), jnp.clip(jnp.round(zero_point), quant_min, quant_max)


@kernel("aten._fused_moving_avg_obs_fq_helper_functional.default")
def observe_and_fake_quantize(
    self: Array,
    observer_on: Array,
    fake_quant_on: Array,
    running_min: Array,
    running_max: Array,
    scale: Array,
    zero_point: Array,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool,
    symmetric_quant: bool,
) -> tuple[Array, ...]:
    """The result and its mask; then the new range, scale and zero point."""
    if per_row_fake_quant and running_min.size != self.shape[ch_axis]:
        raise UnsupportedError("the observer takes its size at its first call; run the model once before the export")
    x, axes = widen(lax.stop_gradient(self)), other_axes(self, ch_axis) if per_row_fake_quant else None

    def averaged(old: Array, new: Array) -> Array:
        new = cast(new, old.dtype).reshape(old.shape)
        moved = jnp.where(jnp.isinf(old), new, old + averaging_const * (new - old))
        return jnp.where(observer_on.reshape(()) != 0, moved, old)

    low, high = averaged(running_min, x.min(axes)), averaged(running_max, x.max(axes))
    scale, zero_point = (
        jnp.where(fake_quant_on.reshape(()) != 0, cast(new, old.dtype).reshape(old.shape), old)
        for new, old in zip(
            _scale_and_zero_point(low, high, quant_min, quant_max, symmetric_quant), (scale, zero_point)
        )
    )
    step, zero = (along(x, ch_axis, self.ndim) if per_row_fake_quant else x.reshape(()) for x in (scale, zero_point))
    return *fake_quantize_if(self, step, zero, fake_quant_on, quant_min, quant_max), low, high, scale, zero_point


@kernel("aten.fused_moving_avg_obs_fake_quant.default")
def observe_and_fake_quantize_without_mask(**args: Array) -> tuple[Array, ...]:
    result, _, *statistics = observe_and_fake_quantize(**args)  # type: ignore[arg-type]
    return result, *statistics


@kernel("aten._fake_quantize_learnable_per_tensor_affine.default")
@kernel("aten._fake_quantize_learnable_per_channel_affine.default")
def fake_quantize_learnable(
    self: Array,
    scale: Array,
    zero_point: Array,
    quant_min: int,
    quant_max: int,
    grad_factor: float,
    axis: int | None = None,
) -> Array:
    """Roundings pass the gradient straight through. `grad_factor` multiplies that of the scale and zero point."""
    scale, zero_point = (p.reshape(()) if axis is None else along(p, axis, self.ndim) for p in (scale, zero_point))
    step, zero = lax.stop_gradient((widen(scale), jnp.clip(jnp.round(widen(zero_point)), quant_min, quant_max)))
    result = fake_quantize(self, step, zero, quant_min, quant_max)
    x, rounded = lax.stop_gradient((widen(self), widen(result)))
    inside = fake_quantize_with_mask(x, step, zero, quant_min, quant_max)[1]
    for_scale = only_tangent(scale) * jnp.where(inside, rounded - x, rounded) / step
    return result + cast(grad_factor * (for_scale - only_tangent(zero_point) * jnp.where(inside, 0, step)), self.dtype)
