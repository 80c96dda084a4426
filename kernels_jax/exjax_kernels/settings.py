"""The settings of JAX that kernels are written for. They are scoped, so the caller's own code keeps its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax


@contextmanager
def standard_settings() -> Iterator[None]:
    """Kernels broadcast and promote as NumPy does, and a program's key is the two words of a Threefry key."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_prng_impl("threefry2x32"),
        jax.legacy_prng_key("allow"),
    ):
        yield
