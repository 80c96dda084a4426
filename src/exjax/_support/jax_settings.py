"""JAX's configuration, as far as it can change compiled code."""

from typing import Any

from exjax_kernels import jax_private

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
        for name, value in jax_private.settings().items()
        if name not in _HARMLESS_NAMES and _HARMLESS_WORDS.isdisjoint(name.split("_"))
    }
