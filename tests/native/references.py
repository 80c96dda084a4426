"""What the kernels should give. NumPy in float64 is exact enough to judge by, and compiles nothing for a new shape."""

import math

import numpy as np

from exjax_kernels.registry import default_registry

_CHUNK = 4096


def epilogue(function, *inputs):
    """By the ops' JAX kernels, on chunks of one size, so that XLA compiles each op once."""
    arrays = np.broadcast_arrays(*inputs)
    shape, size = arrays[0].shape, arrays[0].size
    flat = np.zeros((len(arrays), size + -size % _CHUNK), np.float32)
    flat[:, :size] = [array.ravel() for array in arrays]
    for start in range(0, size, _CHUNK):
        values = list(flat[:, start : start + _CHUNK].copy())
        for step in function.steps:
            arguments = dict(step.constants) | {name: values[number] for name, number in step.values}
            values.append(default_registry.get_op_function(step.op)(**arguments))
        flat[0, start : start + _CHUNK] = values[function.output]
    return flat[0, :size].reshape(shape)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def _pad(x, padding, value=0.0):
    """Of the spatial axes. Negative padding cuts."""
    x = np.pad(x, [(0, 0), *np.maximum(padding, 0), (0, 0)], constant_values=value)
    return x[:, *(slice(max(-low, 0), max(0, size + min(high, 0))) for (low, high), size in zip(padding, x.shape[1:]))]


def _tap(tap, counts, stride, dilation):
    """Where one tap falls in each of `counts` windows."""
    return slice(None), *(slice(t * d, t * d + n * s, s) for t, n, s, d in zip(tap, counts, stride, dilation))


def _grouped(x, weight):
    """(..., groups × inputs) by (groups, inputs, outputs)."""
    groups, inputs, outputs = weight.shape
    rows = x.reshape(math.prod(x.shape[:-1]), groups, inputs).swapaxes(0, 1)
    return product(rows, weight).swapaxes(0, 1).reshape(*x.shape[:-1], groups * outputs)


def convolution(x, weight, geometry):
    x, (outputs, inputs, *window), groups = _pad(x, geometry.padding), weight.shape, geometry.groups
    sizes = zip(x.shape[1:], window, geometry.stride, geometry.dilation)
    counts = [max(0, (size - (taps - 1) * dilation - 1) // stride + 1) for size, taps, stride, dilation in sizes]
    return sum(
        _grouped(
            x[_tap(tap, counts, geometry.stride, geometry.dilation)],
            weight[..., *tap].reshape(groups, outputs // groups, inputs).mT,
        )
        for tap in np.ndindex(*window)
    )


def transposed(x, weight, geometry, output_padding):
    (inputs, outputs, *window), groups, space = weight.shape, geometry.groups, x.shape[1:-1]
    sizes = zip(space, window, geometry.stride, geometry.dilation)
    whole = [(size - 1) * stride + (taps - 1) * dilation + 1 for size, taps, stride, dilation in sizes]
    result = np.zeros((len(x), *whole, outputs * groups))
    for tap in np.ndindex(*window):
        terms = _grouped(x, weight[..., *tap].reshape(groups, inputs // groups, outputs))
        result[_tap(tap, space, geometry.stride, geometry.dilation)] += terms
    return _pad(result, [(-low, more - high) for (low, high), more in zip(geometry.padding, output_padding)])


def _pool_taps(x, size, stride, padding, dilation, ceil_mode, value, overhang):
    """`value` is in the padding, and `overhang` beyond it."""
    counts = []
    for length, taps, step, pad, gap in zip(x.shape[1:], size, stride, padding, dilation):
        count = (length + 2 * pad - gap * (taps - 1) - 1 + (step - 1) * ceil_mode) // step + 1
        counts.append(count - (ceil_mode and (count - 1) * step >= length + pad))
    x = _pad(_pad(x.astype(np.float64), [(p, p) for p in padding], value), [(0, s) for s in stride], overhang)
    return np.stack([x[_tap(tap, counts, stride, dilation)] for tap in np.ndindex(*size)])


def max_pool(x, size, stride, padding, dilation, ceil_mode):
    return _pool_taps(x, size, stride, padding, dilation, ceil_mode, -np.inf, -np.inf).max(0)


def avg_pool(x, size, stride, padding, ceil_mode, count_include_pad, divisor):
    geometry = size, stride, padding, [1] * len(size), ceil_mode
    counts = _pool_taps(np.ones_like(x), *geometry, count_include_pad, 0).sum(0)
    return _pool_taps(x, *geometry, 0, 0).sum(0) / (divisor or counts)


def mean(x, axes, keepdims=True):
    """NumPy's own warns of an empty array."""
    return x.sum(axes, np.float64, keepdims=keepdims) / np.float64(math.prod(x.shape[axis] for axis in axes))


def norm(x, axes, eps, centred=True):
    x = x - mean(x, axes) if centred else x.astype(np.float64)
    return x / np.sqrt(mean(x * x, axes) + eps)


def softmax(x, safe):
    weights = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True, initial=np.finfo(np.float32).min))
    total = weights.sum(-1, keepdims=True)
    return weights / (np.where(total == 0, 1, total) if safe else total)


def attention(query, key, value, mask, scale, is_causal, fills=False):
    key, value = (np.repeat(x, query.shape[1] // x.shape[1], 1) for x in (key, value))
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    scores = product(query * scale, key.mT).astype(np.float32)  # which a mask of the lowest float swallows
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    if mask is not None and mask.dtype == bool:
        scores = np.where(mask, scores, -np.inf if fills else scores - np.inf)
    elif mask is not None:
        scores = scores + mask
    return product(softmax(scores, safe=True), value)
