"""JAX's configuration, as far as it can change compiled code."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax._src.config import config_states

# A setting whose name has one of these words only reports, or says where things run. Any other is taken to change the
# code, so that none is missed in a later JAX.
_HARMLESS_WORDS = frozenset(
    {"log", "logging", "debug", "dump", "dumps", "warn", "color", "traceback", "tracebacks", "guard"}
    | {"cache", "caches", "platform", "platforms", "device", "devices", "address", "addresses", "timeout"}
)
# exjax always compiles with the first, and the second only forbids compiling.
_HARMLESS_NAMES = ("jax_enable_x64", "jax_no_tracing")


def current_settings() -> dict[str, Any]:
    """By name, as this thread has them now."""
    return {
        name: value
        for name, value in jax.config.values.items()
        if name not in _HARMLESS_NAMES and _HARMLESS_WORDS.isdisjoint(name.split("_"))
    }


@contextlib.contextmanager
def using_settings(settings: Mapping[str, Any]) -> Iterator[None]:
    """For this thread and this block. The few settings that JAX has only for the whole process stay as they are."""
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            if name in config_states and config_states[name].value != value:
                stack.enter_context(config_states[name](value))
        yield
