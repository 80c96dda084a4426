"""Where and how a program is compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import jax

from exjax._support.jax_settings import current_settings
from exjax.lowering.target import Target
from exjax_ir.errors import ExecutionError, InputError
from exjax_ir.graph import Value
from exjax_kernels.jax_private import using_settings

if TYPE_CHECKING:
    from exjax.runtime.cache.entry import Entry
    from exjax.runtime.sharding.meshes import Placement

Made = TypeVar("Made")


@dataclass(frozen=True)
class Options:
    """`settings` are JAX's, as they were when the program was compiled."""

    target: Target
    device: jax.Device
    placement: Placement | None = None
    cache: Entry | None = None
    settings: Mapping[str, Any] = field(default_factory=current_settings)

    @cached_property
    def sharding(self) -> jax.sharding.Sharding:
        """The device, or a copy on every device of the mesh."""
        return self.placement.replicated if self.placement else jax.sharding.make_single_device_sharding(self.device)

    def sharding_of(self, value: Value | None, shape: Sequence[int] = ()) -> jax.sharding.Sharding:
        """`None` stands for an array that is no value of the graph, such as the random key. Every device has it."""
        return self.placement.sharding(value, shape) if self.placement and value else self.sharding

    def using_kernels(self, variants: Mapping[str, str]) -> Options:
        """With the tuner's choices, whose code the cache keeps apart from that of any others."""
        chosen = replace(self, target=replace(self.target, variants=variants))
        return chosen.within(repr(sorted(variants.items()))) if variants else chosen

    def within(self, name: str) -> Options:
        """For a method or a delegate, whose code the cache keeps under that name."""
        return replace(self, cache=self.cache.within(name)) if self.cache else self

    def code(self, what: Any, make: Callable[[], Made]) -> Made:
        """The code that `make` compiles, or that the cache has for `what`.

        Code outlives the call that needed it first, so the settings around that call must not reach it.
        """
        try:
            with using_settings(self.settings):
                return self.cache.code(what, make) if self.cache else make()
        except (jax.errors.JaxRuntimeError, TypeError, ValueError, OverflowError) as error:
            raise ExecutionError(f"XLA cannot compile the program for these inputs: {error}") from error


def without_mesh(ours: object) -> contextlib.AbstractContextManager[Any]:
    """A program on a mesh runs with automatic axes, whatever mesh its caller has set."""
    return contextlib.nullcontext() if ours is None else jax.set_mesh(None)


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
