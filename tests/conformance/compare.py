"""Compares one result with PyTorch's, in dtype, shape and values."""

import numpy as np


class MismatchError(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise MismatchError(message)


def compare_types(actual, expected, what):
    got, wanted = (f"{x.dtype}{list(x.shape)}" for x in (actual, expected))
    require(got == wanted, f"{what} is {got}, not {wanted}")


def compare_values(actual, expected, tolerance, what):
    """NaN equals NaN, and an infinity equals only itself."""
    if expected.dtype.kind in "biu":
        close, error = actual == expected, actual != expected
    else:
        actual, expected = (x.astype(complex if expected.dtype.kind == "c" else float) for x in (actual, expected))
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        with np.errstate(all="ignore"):
            atol = tolerance.atol + tolerance.of_largest * largest
            close = np.isclose(actual, expected, tolerance.rtol, atol, equal_nan=True)
            error = np.where(close, 0, np.abs(actual - expected))
    if not close.all():
        worst = np.argmax(error)
        raise MismatchError(
            f"{what}: {np.count_nonzero(~close)} of {close.size} differ, "
            f"the worst being {actual.flat[worst]:.9g} for {expected.flat[worst]:.9g}"
        )
