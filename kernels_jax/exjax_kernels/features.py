"""What a kernel may need of the machine, beyond its platform. Each is looked for only when a kernel asks."""

import functools
from collections.abc import Callable

import numpy as np


@functools.cache
def has_vnni() -> bool:
    found = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    return not {"AVX512_CLX", "AVX512_ICL"}.isdisjoint(found)


# A backend adds those that only it has.
FEATURES: dict[str, Callable[[], bool]] = {"vnni": has_vnni}
