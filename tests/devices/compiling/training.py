"""A bfloat16 training step of a Llama, with its optimizer."""

import functools
from unittest import mock

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import exjax
from exjax.runtime import pure
from tests.devices.compiling import language_models
from tests.devices.compiling.case import Case

TOKENS = 4096
DEVICES = 4
_OPTIONS = {
    "plain": {},
    "padded": {"padded": True},
    "remat": {"remat": True},
    "scan": {"scan": True},
    "scan remat padded": {"scan": True, "remat": True, "padded": True},
    "fsdp": {"rules": "fsdp"},
    "fsdp scan remat padded": {"rules": "fsdp", "scan": True, "remat": True, "padded": True},
}


def cases():
    sizes = {"scores": language_models.CONFIGS["llama"]["num_attention_heads"] * TOKENS**2}
    for name, options in _OPTIONS.items():
        # Only a padding mask's values say whether cuDNN can serve, so there is a conditional.
        may_loop = "scan" in options or "padded" in options
        build = functools.partial(_build, **options)
        yield Case(name, build, is_half=True, may_loop=may_loop, needs_cudnn=True, sizes=sizes, tokens=TOKENS)


def _build(accelerator, **options):
    return [build_step(accelerator, language_models.converted("llama", "float32", False), TOKENS, **options)]


def build_step(accelerator, program, tokens, padded=False, rules=None, **options):
    """Each device has one row. The `options` are those of `to_jax`."""
    mesh = Mesh(accelerator.devices(DEVICES), ("data",)) if rules else None
    with mock.patch.object(pure, "_placed", _without_values):
        apply, params, state = exjax.to_jax(
            program, platform=accelerator.platform, dtype="bfloat16", mesh=mesh, rules=rules, **options
        )
    optimizer = optax.adamw(1e-4)

    def step(params, moments, state, batch):
        loss, gradients = jax.value_and_grad(lambda params: apply(params, state, **batch)[0]["loss"])(params)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    moments = optax.tree_map_params(optimizer, lambda _, like: like, jax.eval_shape(optimizer.init, params), params)
    rows = _on(mesh, (mesh.size if mesh else 1, tokens), np.int32, "data")
    moments = jax.tree.map(lambda x: x if x.shape else _on(mesh, x.shape, x.dtype), moments)
    batch = {"input_ids": rows, "labels": rows} | ({"attention_mask": rows} if padded else {})
    return accelerator.build(step, params, moments, state, batch, donate_argnums=(0, 1))


def _on(mesh, shape, dtype, *axes):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=mesh and NamedSharding(mesh, PartitionSpec(*axes)))


def _without_values(array, name, target, type=None):
    """A device that is not there cannot hold a weight."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=target.shardings and target.shardings.of(name, type))
