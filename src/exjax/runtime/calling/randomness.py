"""The key that random ops draw from. It is a part of a program's state."""

from typing import Any

import jax
import numpy as np

from exjax_ir.graph import Graph, Node
from exjax_ir.program import RANDOM_KEY
from exjax_ir.traits import Trait
from exjax_ir.types import TensorType

KEY = RANDOM_KEY
KEY_TYPE = TensorType(np.dtype("uint32"), (2,))
# Ops that are tagged as random draw nothing when one of these arguments is false or zero.
_SWITCHES = ("train", "training", "dropout", "dropout_p")


def initial_key() -> np.ndarray:
    return np.zeros(2, np.uint32)


def key_data(key: Any) -> Any:
    """A seed, or either of JAX's kinds of key, as the two words that the state holds."""
    if isinstance(key, int):
        key = jax.random.key(key, impl="threefry2x32")
    is_typed = isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(key) if is_typed else key


def draws(graph: Graph) -> bool:
    return any(map(_draws, graph.walk()))


def is_dropout(node: Node) -> bool:
    return _draws(node) and any(switch in node.args for switch in _SWITCHES)


def _draws(node: Node) -> bool:
    return node.has(Trait.RANDOM) and all(node.args.get(switch, True) not in (False, 0) for switch in _SWITCHES)
