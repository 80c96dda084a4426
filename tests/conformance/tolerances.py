"""How close a result must be: PyTorch's own tolerances, and one table of the places where we allow more."""

import re
from typing import NamedTuple


class Tolerance(NamedTuple):
    """`|actual - expected| <= atol + rtol * |expected| + of_largest * max|expected|`."""

    rtol: float = 0
    atol: float = 0
    of_largest: float = 0


# The defaults of `torch.testing.assert_close`, by the result's dtype. Other dtypes must be equal.
DEFAULT = {
    "float16": Tolerance(1e-3, 1e-5),
    "bfloat16": Tolerance(1.6e-2, 1e-5),
    "float32": Tolerance(1.3e-6, 1e-5),
    "float64": Tolerance(1e-7, 1e-7),
    "complex64": Tolerance(1.3e-6, 1e-5),
    "complex128": Tolerance(1e-7, 1e-7),
}

_FLOAT32 = "float32 decomposed weights constants gradient"
_CANCELS = "sums of large terms that cancel, so their order shows"
_CONDITION = "the matrix's condition number magnifies rounding; PyTorch's result is about as far from float64's"
_HALF_SUMS = "PyTorch rounds partial sums to the half type, and we sum in float32"
_SUMMED_IN_HALF = (
    r"aten\..*_backward.default|addbmm|_batch_norm_with_update|grid_sampler_2d"
    r"|nn.functional.(conv_transpose.d|adaptive_avg_pool3d|interpolate.area|instance_norm|grid_sample)"
)
# Operators (a regular expression), modes, tolerance, and why the results cannot be expected to agree better.
WIDER = [
    ("stft", "gradient", Tolerance(of_largest=1e-6), "the window's gradient sums hundreds of frames, so order shows"),
    (r"nn.functional.(normalize|prelu)", "gradient", Tolerance(atol=5e-5), _CANCELS),
    (r"nn.functional.conv_transpose2d|grid_sampler_2d", "gradient", Tolerance(of_largest=2e-6), _CANCELS),
    (r"nn.functional.conv_transpose3d|linalg.multi_dot", _FLOAT32, Tolerance(of_largest=1e-6), _CANCELS),
    (r"fft.hfft2", "int64", Tolerance(of_largest=1e-6), _CANCELS),
    (r"linalg.(ldl_solve|cond|pinv.hermitian)|matrix_exp", _FLOAT32, Tolerance(of_largest=1e-5), _CONDITION),
    (r"linalg.(householder_product|matrix_power|svd)", "gradient", Tolerance(of_largest=5e-6), _CONDITION),
    ("linalg.pinv.hermitian", "gradient", Tolerance(of_largest=3e-5), "it multiplies the inverse's error twice over"),
    ("atanh|asin", "gradient", Tolerance(rtol=2e-5), "PyTorch's 1 - x * x cancels near 1; (1 - x) * (1 + x) does not"),
    ("erfinv", "gradient", Tolerance(rtol=5e-5), "it is exp(result²), which magnifies the last bits of XLA's erfinv"),
    ("logsumexp", "gradient", Tolerance(rtol=2e-5), "PyTorch's exp(input - result) has the result's rounding error"),
    (
        "logcumsumexp",
        "gradient",
        Tolerance(of_largest=2e-3),
        "a sample lies near 5000, where float32 steps by 5e-4, and the gradient is exp(input - result)",
    ),
    (
        r"nn.functional.layer_norm|native_layer_norm",
        "gradient bfloat16",
        Tolerance(atol=1e-4),
        "over one element the exact result is 0, and PyTorch's is its rounding error over the root of eps",
    ),
    ("nanmean", "float16", Tolerance(of_largest=1e-3), "PyTorch gives 0.018875 where the exact mean is 0.018595"),
    (_SUMMED_IN_HALF, "float16", Tolerance(of_largest=2e-3), _HALF_SUMS),
    (_SUMMED_IN_HALF, "bfloat16", Tolerance(atol=4e-3, of_largest=8e-3), _HALF_SUMS),
    (
        "nn.functional.scaled_dot_product_attention",
        "float16",
        Tolerance(of_largest=1e-3),
        "PyTorch rounds the attention weights to float16, and we keep them in float32",
    ),
    (
        "grid_sampler_3d",
        "float16 bfloat16",
        Tolerance(of_largest=3e-2),
        "PyTorch reflects and weighs in the half type; its result is three times as far from float64's as from ours",
    ),
]

# An OpInfo states its overrides per PyTorch test. These tests compare with another device, or compare gradients.
_OTHER_DEVICES = re.compile(r"TestConsistency|MPS|Cuda|CUDA")
_GRADIENTS = re.compile(r"grad|backward|vjp|jvp|forward_ad", re.IGNORECASE)


def allowances(case, mode):
    return [wider for names, modes, wider, _ in WIDER if mode in modes.split() and re.fullmatch(names, case.operator)]


def tolerance(case, mode, result_dtype):
    if result_dtype.name not in DEFAULT:
        return Tolerance()
    allowed = [DEFAULT[result_dtype.name]]
    for stated in case.info["tolerances"]:
        is_relevant = mode == "gradient" or not _GRADIENTS.search(stated["test"])
        if stated["dtype"] == case.dtype and is_relevant and not _OTHER_DEVICES.search(stated["test"]):
            allowed.append(Tolerance(stated["rtol"], stated["atol"]))
    allowed += allowances(case, mode)
    return Tolerance(*map(max, zip(*allowed, strict=True)))
