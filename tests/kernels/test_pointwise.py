import math

import jax
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F

import exjax
from exjax.kernels import default_registry
from exjax_ir.errors import ExecutionError
from exjax_kernels.call import call_op
from exjax_kernels.context import Context
from tests.support import Fn, assert_gradients_match_torch, assert_matches_torch, assert_same

aten = torch.ops.aten
EXACT = {"rtol": 0, "atol": 0}
EXTREMES = torch.tensor([0, -0.0, 1, -1, 0.5, -2.5, 3, 20.5, -100, 1e20, math.inf, -math.inf, math.nan])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def quotients(x, column):
    return x / 0.3, x / column, x / 3 / 7, x / (column / 3), x // 0.1, torch.div(x, 0.1, rounding_mode="trunc")


def test_division_is_exact_to_the_last_bit():
    x, column = noise(16, 64), noise(16, 1) + 5
    assert_matches_torch(quotients, x, column, **EXACT)
    apply, params, state = exjax.to_jax(exjax.from_torch(Fn(quotients), (x, column)))
    batched = jax.jit(jax.vmap(lambda x: apply(params, state, x, column.numpy())[0]))(x[None].numpy())
    assert_same([result[0] for result in batched], quotients(x, column), **EXACT)


def test_results_that_get_floored_are_exact():
    def exact(n):
        return (2**n).log2(), (10 ** n[:10]).log10(), n.exp2(), torch.hypot(3 * n, 4 * n), (n * n).sqrt()

    assert_matches_torch(exact, torch.arange(60.0), **EXACT)


def test_integer_arithmetic():
    def arithmetic(x, y):
        truncated = torch.div(x, y, rounding_mode="trunc")
        return x // y, truncated, x % y, x.fmod(y), 7 % y, y**x, x**5, 2**x, x << 3, x >> y.abs(), x.square()

    assert_matches_torch(arithmetic, torch.tensor([-7, 7, 2**40 + 1, 64, -3, 65]), torch.tensor([2, -2, 7, 2, -1, 3]))


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_is_an_error(divide):
    run = assert_matches_torch(divide, torch.tensor([4, 5]), torch.tensor([2, 3]))
    with pytest.raises(ExecutionError, match="division by zero"):
        run(np.array([4, 5]), np.array([2, 0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_with_scalars(dtype):
    def scaled(x):
        return x * 1e-8, x * 0.1, x / 1e5, x + 0.1, 1 - x, x == 0.1, x**2, x // 0.1, x.clamp(0.1)

    assert_matches_torch(scaled, torch.tensor([0.1, -6e4, 3.3, 250], dtype=dtype), **EXACT)


def test_unary_ops_on_extreme_values():
    functions = [torch.relu, F.relu6, F.silu, F.elu, F.softplus, F.mish, F.hardswish, F.hardsigmoid, F.logsigmoid]
    functions += [F.softshrink, F.hardshrink, torch.sigmoid, torch.sign, torch.angle, torch.round, torch.nan_to_num]
    functions += [torch.sinh, torch.cosh, torch.log2, torch.log10, torch.frexp, torch.logit, torch.special.entr]
    assert_matches_torch(lambda x: [function(x) for function in functions], EXTREMES)


def test_binary_ops_on_extreme_values():
    functions = [torch.div, torch.floor_divide, torch.fmod, torch.pow, torch.maximum, torch.fmin, torch.clamp_min]
    functions += [
        torch.clamp_max,
        torch.hypot,
        torch.atan2,
        torch.copysign,
        torch.logaddexp,
        torch.xlogy,
        torch.isclose,
    ]
    assert_matches_torch(lambda x: [function(x[:, None], x) for function in functions], EXTREMES)


def test_gradients_at_kinks():
    def kinks(x):
        zero = x.flip(0)[3]
        return [
            *(f(x) for f in (torch.relu, torch.abs, F.relu6, F.hardtanh, F.leaky_relu, F.elu, F.logsigmoid)),
            *(f(x) for f in (F.hardswish, F.hardsigmoid, F.softplus, torch.sinc, torch.special.i1e)),
            *(f(x, zero) for f in (torch.maximum, torch.fmax, torch.clamp_min, torch.atan2, torch.copysign)),
            x.clamp(-1, 1),
            F.softshrink(x, 1),
            F.softplus(50 * x),
            F.elu(50 * x),
            x**0,
            x.abs() ** (zero + 2),
        ]

    assert_gradients_match_torch(kinks, torch.tensor([-3.0, -1, -0.5, 0, 1, 3, 6]))


def test_overloads_that_opinfos_do_not_reach():
    def overloads(x, n):
        z = torch.complex(x, x.flip(0))
        return (
            aten._add_relu(x, x, alpha=-2),
            aten._prelu_kernel(x, x[:1]),
            aten.log_sigmoid_forward(x)[0],
            aten._neg_view(x),
            torch.isin(n, 2),
            torch.isin(2, n, invert=True),
            torch.ldexp(x, n),
            torch.float_power(2, n),
            torch.where(x > 0, 1, 2.5),
            torch.special.xlogy(2, x.abs()),
            (z.conj() * z).imag,
            torch.view_as_real(z.sgn() / z.exp()),
            z.angle() + z.abs(),
            aten.sigmoid_backward(x, x),
            aten.tanh_backward(x, x),
            aten.threshold_backward(x, x, 0.5),
            aten.silu_backward(x, x),
            aten.gelu_backward(x, x, approximate="tanh"),
            aten._log_softmax_backward_data(x, x, 0, torch.float32),
        )

    assert_matches_torch(overloads, noise(4), torch.tensor([1, 2, -3, 0]))


def test_python_results():
    x = np.array([1, 2], "float32")

    def compared(name, other):
        return call_op(f"aten.{name}.default", {"self": x, "other": other}, Context())

    assert_same([compared("equal", x.astype("int32")), compared("equal", x[None])], [True, False])
    assert_same([compared("allclose", x + 1e-6), compared("allclose", x + 1e-3)], [True, False])


def test_rrelu_draws_slopes_in_training():
    x = torch.tensor([[-1.0], [2.0]]).repeat(1, 2000)
    run = exjax.compile(exjax.from_torch(Fn(lambda x: F.rrelu(x, 0.1, 0.3, training=True)), (x,)))
    negative, positive = np.asarray(run(x))
    assert (positive == 2).all()
    np.testing.assert_allclose(np.quantile(-negative, [0, 0.5, 1]), [0.1, 0.2, 0.3], atol=0.01)


def test_special_functions_over_a_wide_range():
    special = torch.special
    functions = [special.erfcx, special.log_ndtr]
    functions += [special.scaled_modified_bessel_k0, special.modified_bessel_k1, special.digamma]
    x = torch.tensor([-20.5, -2.2, -1.9, 0, 1e-9, 0.3, 1.99, 2.01, 2.2, 4.9, 5.1, 30, 900], dtype=torch.float64)
    assert_matches_torch(lambda x: [function(x) for function in functions], x)
    # PyTorch's own values of these are off by about 1e-6 near 5 and near -2.2.
    references = {f"bessel_{name}": getattr(scipy.special, name) for name in ("j0", "j1", "y0", "y1")}
    for name, reference in (references | {"airy_ai": lambda x: scipy.special.airy(x)[0]}).items():
        with jax.enable_x64(True):
            actual = jax.jit(default_registry.get_op_function(f"aten.special_{name}.default"))(x.numpy())
        np.testing.assert_allclose(actual, reference(x.numpy()), rtol=1e-11)
