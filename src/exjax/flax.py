"""A program as a Flax module, and back."""

from exjax.interop.flax import from_flax, to_flax

__all__ = ["from_flax", "to_flax"]
