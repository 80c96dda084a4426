"""Where and how a program is compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import jax

from exjax._support.jax_settings import current_settings, using_settings
from exjax.lowering.target import Target
from exjax.runtime.sizes.proof.outcome import Proof
from exjax_ir.errors import InputError
from exjax_ir.graph import Value

if TYPE_CHECKING:
    from exjax.runtime.cache.entry import Entry
    from exjax.runtime.sharding.meshes import Placement

Made = TypeVar("Made")


@dataclass(frozen=True)
class Options:
    """`settings` are JAX's, as they were when the program was compiled. `proof` is what `pad=` rests on."""

    target: Target
    device: jax.Device
    placement: Placement | None = None
    cache: Entry | None = None
    proof: Proof = field(default_factory=Proof)
    settings: Mapping[str, Any] = field(default_factory=current_settings)

    @cached_property
    def sharding(self) -> jax.sharding.Sharding:
        """The device, or a copy on every device of the mesh."""
        return self.placement.replicated if self.placement else jax.sharding.make_single_device_sharding(self.device)

    def weight_sharding(self, weight: Value) -> jax.sharding.Sharding:
        return self.placement.sharding(weight, ()) if self.placement else self.sharding

    def within(self, name: str) -> Options:
        """For a method or a delegate, whose code the cache keeps under that name."""
        return replace(self, cache=self.cache.within(name)) if self.cache else self

    def code(self, what: Any, make: Callable[[], Made]) -> Made:
        """The code that `make` compiles, or that the cache has for `what`.

        Code outlives the call that needed it first, so the settings around that call must not reach it.
        """
        with using_settings(self.settings):
            return self.cache.code(what, make) if self.cache else make()

    def abstract(self, array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=self.sharding)


def find_device(device: jax.Device | str | None) -> jax.Device:
    """A device, a name such as "cpu" or "cuda:1", or `None` for JAX's default."""
    device = device or jax.config.jax_default_device  # type: ignore[attr-defined]
    if isinstance(device, jax.Device):
        return device
    platform, _, index = str(device or "").partition(":")
    try:
        return jax.local_devices(backend=platform or None)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError) as error:
        raise InputError(f"there is no device {str(device)!r}; JAX has {', '.join(map(str, jax.devices()))}") from error
