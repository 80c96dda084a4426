"""The key that random ops draw from. It is a part of a program's state."""

from typing import Any

import jax
import numpy as np

from exjax_ir.graph import RANDOM_SWITCHES, Graph, Node
from exjax_ir.program import RANDOM_KEY
from exjax_ir.types import TensorType

KEY = RANDOM_KEY
KEY_TYPE = TensorType(np.dtype("uint32"), (2,))


def initial_key() -> np.ndarray:
    return np.zeros(2, np.uint32)


def key_data(key: Any) -> Any:
    """A seed, or either of JAX's kinds of key, as the two words that the state holds."""
    if isinstance(key, int):
        key = jax.random.key(key, impl="threefry2x32")
    is_typed = isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(key) if is_typed else key


def draws(graph: Graph) -> bool:
    return any(node.draws for node in graph.walk())


def is_dropout(node: Node) -> bool:
    return node.draws and any(switch in node.args for switch in RANDOM_SWITCHES)
