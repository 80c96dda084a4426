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

# Operators (a regular expression), modes, tolerance, and why no correct kernel can be expected to do better.
WIDER = [
    ("stft", "gradient", Tolerance(of_largest=1e-6), "the window's gradient sums hundreds of frames, so order shows"),
    ("nanmean", "float16", Tolerance(of_largest=1e-3), "PyTorch gives 0.018875 where the exact mean is 0.018595"),
    ("atanh", "gradient", Tolerance(rtol=2e-5), "PyTorch's 1 - x * x cancels near 1; JAX's (1 - x) * (1 + x) does not"),
    (
        r"aten\..*_backward.default",
        "float16",
        Tolerance(of_largest=2e-3),
        "PyTorch sums these in float16, we in float32",
    ),
    ("float_power", "gradient", Tolerance(rtol=2e-5), "PyTorch computes it in float64, and gradients run without x64"),
    (
        "logcumsumexp",
        "gradient",
        Tolerance(of_largest=2e-3),
        "a sample lies near 5000, where float32 steps by 5e-4, and the gradient is exp(input - result)",
    ),
    (
        r"nn.functional.(normalize|prelu)",
        "gradient",
        Tolerance(atol=5e-5),
        "sums of large terms that cancel, so their order shows",
    ),
]

# An OpInfo states its overrides per PyTorch test. These tests compare with another device, or compare gradients.
_OTHER_DEVICES = re.compile(r"TestConsistency|MPS|Cuda|CUDA")
_GRADIENTS = re.compile(r"grad|backward|vjp|jvp|forward_ad", re.IGNORECASE)


def tolerance(case, mode, result_dtype):
    if result_dtype.name not in DEFAULT:
        return Tolerance()
    allowed = [DEFAULT[result_dtype.name]]
    for stated in case.info["tolerances"]:
        is_relevant = mode == "gradient" or not _GRADIENTS.search(stated["test"])
        if stated["dtype"] == case.dtype and is_relevant and not _OTHER_DEVICES.search(stated["test"]):
            allowed.append(Tolerance(stated["rtol"], stated["atol"]))
    allowed += [
        wider for names, modes, wider, _ in WIDER if mode in modes.split() and re.fullmatch(names, case.operator)
    ]
    return Tolerance(*map(max, zip(*allowed, strict=True)))
