from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import exjax
from exjax.flax import Trainable

DIGITS = Path(__file__).parents[2] / "examples/digits"


def test_a_model_trains_and_comes_back():
    images = np.load(DIGITS / "held_out.npz")["images"].astype(np.float32)
    layer = exjax.to_flax(exjax.load(DIGITS / "digits.pt2"))
    optimizer = nnx.Optimizer(layer, optax.sgd(1e-4), wrt=Trainable)

    @nnx.jit
    def step(layer, optimizer):
        loss, gradients = nnx.value_and_grad(lambda layer: -jax.nn.log_softmax(layer(images))[:, 0].mean())(layer)
        optimizer.update(layer, gradients)
        return loss

    first, second = step(layer, optimizer), step(layer, optimizer)
    assert second < first
    np.testing.assert_allclose(exjax.compile(exjax.from_flax(layer))(images), layer(images), atol=1e-4)
