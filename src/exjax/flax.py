"""A program as a Flax module, and back. `Trainable` and `Frozen` are the kinds of its parameters, and so filters."""

from exjax.interop.flax import flax_classes as _flax_classes
from exjax.interop.flax import from_flax, to_flax

__all__ = ["Frozen", "Trainable", "from_flax", "to_flax"]  # noqa: F822


def __getattr__(name: str) -> object:
    """Flax is imported only when one of its classes is asked for."""
    if name not in __all__:
        raise AttributeError(f"module 'exjax.flax' has no attribute {name!r}")
    return getattr(_flax_classes(), name)
