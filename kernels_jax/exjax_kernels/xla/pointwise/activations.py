"""Activation functions. Which side of a `where` holds a kink decides its gradient, and follows PyTorch."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from exjax_kernels.context import Context
from exjax_kernels.dtypes import Scalar, cast, promoting
from exjax_kernels.registry import kernel
from exjax_kernels.xla.pointwise.arithmetic import add
from exjax_kernels.xla.tables import register_unary


@kernel("aten.relu.default")
def relu(self: Array) -> Array:
    return jax.nn.relu(self)


@kernel("aten._add_relu.Tensor", "aten._add_relu.Scalar")
def add_relu(self: Array, other: Array, alpha: Scalar = 1) -> Array:
    return relu(add(self, other, alpha))


@kernel("aten.hardtanh.default")
def hardtanh(self: Array, min_val: Scalar = -1, max_val: Scalar = 1) -> Array:
    low, high = cast(min_val, self.dtype), cast(max_val, self.dtype)
    raised = jnp.where(self <= low, low, self)
    return jnp.where(raised >= high, high, raised)


@kernel("aten.threshold.default")
@promoting()
def threshold(self: Array, threshold: Scalar, value: Scalar) -> Array:
    return jnp.where(self <= cast(threshold, self.dtype), cast(value, self.dtype), self)


@kernel("aten.leaky_relu.default")
@promoting()
def leaky_relu(self: Array, negative_slope: float = 0.01) -> Array:
    return jnp.where(self > 0, self, self * negative_slope)


@kernel("aten._prelu_kernel.default")
def _prelu(self: Array, weight: Array) -> Array:
    return jnp.where(self > 0, self, self * weight)


@kernel("aten.prelu.default")
def prelu(self: Array, weight: Array) -> Array:
    return _prelu(self, weight.reshape([weight.size if axis == 1 else 1 for axis in range(self.ndim)]))


@kernel("aten.rrelu_with_noise_functional.default")
def rrelu_with_noise(
    self: Array, noise: Array, lower: float, upper: float, training: bool, ctx: Context
) -> tuple[Array, Array]:
    if not training:
        return leaky_relu(self, (lower + upper) / 2), noise
    slopes = jax.random.uniform(ctx.next_key(), self.shape, jnp.float32, lower, upper)
    noise = jnp.where(self <= 0, cast(slopes, self.dtype), 1)
    return self * noise, noise


@kernel("aten.rrelu.default")
def rrelu(self: Array, lower: float, upper: float, training: bool, ctx: Context) -> Array:
    return rrelu_with_noise(self, self, lower, upper, training, ctx)[0]


@kernel("aten.elu.default")
@promoting()
def elu(self: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    negative = jnp.where(self > 0, 0, self)  # an overflow in the branch not taken would make the gradient NaN
    return jnp.where(self > 0, self * scale, jnp.expm1(negative * input_scale) * (alpha * scale))


@kernel("aten.celu.default")
def celu(self: Array, alpha: float = 1) -> Array:
    return elu(self, alpha, 1, 1 / alpha)


@kernel("aten.gelu.default")
@promoting()
def gelu(self: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return 0.5 * self * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (self + 0.044715 * self**3)))
    return 0.5 * self * (1 + lax.erf(self * math.sqrt(0.5)))


@kernel("aten.softplus.default")
@promoting()
def softplus(self: Array, beta: float = 1, threshold: float = 20) -> Array:
    linear = self * beta > threshold
    return jnp.where(linear, self, jnp.log1p(jnp.exp(jnp.where(linear, 0, self * beta))) / beta)


@kernel("aten.hardshrink.default")
def hardshrink(self: Array, lambd: float = 0.5) -> Array:
    return jnp.where(jnp.abs(self) <= lambd, 0, self)


@kernel("aten.softshrink.default")
@promoting()
def softshrink(self: Array, lambd: float = 0.5) -> Array:
    return jnp.where(jnp.abs(self) <= lambd, 0, self - jnp.sign(self) * lambd)


@kernel("aten.glu.default")
@promoting()
def glu(self: Array, dim: int = -1) -> Array:
    values, gates = jnp.split(self, 2, dim)
    return values * lax.logistic(gates)


@kernel("aten.log_sigmoid.default")
@promoting()
def log_sigmoid(self: Array) -> Array:
    return jax.nn.log_sigmoid(self)


@kernel("aten.log_sigmoid_forward.default")
def log_sigmoid_forward(self: Array) -> tuple[Array, Array]:
    return log_sigmoid(self), jnp.exp(-jnp.abs(self))


register_unary({"relu6": lambda x: hardtanh(x, 0, 6)})
register_unary(
    {
        "hardsigmoid": lambda x: hardtanh(x + 3, 0, 6) / 6,
        "hardswish": lambda x: x * hardtanh(x + 3, 0, 6) / 6,
        "mish": lambda x: x * jnp.tanh(softplus(x)),
        "selu": lambda x: elu(x, 1.6732632423543772, 1.0507009873554805),
        "sigmoid special_expit": lax.logistic,
        "silu": lambda x: x * lax.logistic(x),
    },
    floating=True,
)


@kernel("aten.sigmoid_backward.default")
@promoting("grad_output", "output")
def sigmoid_backward(grad_output: Array, output: Array) -> Array:
    return grad_output * ((1 - output) * output).conj()


@kernel("aten.tanh_backward.default")
@promoting("grad_output", "output")
def tanh_backward(grad_output: Array, output: Array) -> Array:
    return grad_output * (1 - output * output).conj()


@kernel("aten.threshold_backward.default")
@promoting("grad_output", "self")
def threshold_backward(grad_output: Array, self: Array, threshold: Scalar) -> Array:
    return jnp.where(self <= threshold, 0, grad_output)


@kernel("aten.silu_backward.default")
@promoting("grad_output", "self")
def silu_backward(grad_output: Array, self: Array) -> Array:
    return grad_output * jax.grad(lambda x: jax.nn.silu(x).sum())(self)


@kernel("aten.gelu_backward.default")
@promoting("grad_output", "self")
def gelu_backward(grad_output: Array, self: Array, approximate: str = "none") -> Array:
    return grad_output * jax.grad(lambda x: gelu(x, approximate).sum())(self)
