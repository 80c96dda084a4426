"""Checks that need four devices, which JAX can only be given as it starts: `test_meshes.py` runs this file.

With a port and a process number, the devices are those of two processes.
"""

import json
import sys
import traceback
from functools import cache
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import exjax
from exjax.backends.cpu.kernels import training
from tests.generation import toy

RULES = {
    "*_embeddings.weight": P(None, "model"),
    "*.output.dense.weight": P(None, "model"),
    "*LayerNorm*": P(),
    "*.weight": P("model"),
}


def load(name):
    program = exjax.load(Path(sys.argv[1], f"{name}.pt2"))
    with np.load(Path(sys.argv[1], f"{name}.npz")) as file:
        return program, list(file.values())


@cache
def on_one_device(name):
    program, inputs = load(name)
    return jax.device_get(exjax.compile(program)(*inputs))


def whole(array):
    return np.asarray(jax.device_put(array, NamedSharding(array.sharding.mesh, P())))


def assert_close(sharded, alone):
    for ours, theirs in zip(jax.tree.leaves(sharded), jax.tree.leaves(alone), strict=True):
        with jax.enable_x64(True):
            np.testing.assert_allclose(whole(ours), theirs, rtol=1e-4, atol=1e-5, strict=True)


def bytes_by_device():
    """Of every array that is alive."""
    buffers = {
        (s.device, s.data.unsafe_buffer_pointer()): s.data.nbytes
        for a in jax.live_arrays()
        for s in a.addressable_shards
    }
    return np.array([sum(n for (on, _), n in buffers.items() if on == device) for device in jax.local_devices()])


def check_batch_and_weights_on_two_axes():
    program, inputs = load("bert")
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    result = exjax.compile(program, mesh=mesh, rules=RULES)(*inputs)
    assert result.last_hidden_state.sharding == NamedSharding(mesh, P("data"))
    assert_close(result, on_one_device("bert"))


def check_a_device_holds_only_its_shards():
    program, inputs = load("bert")
    before = bytes_by_device()
    run = exjax.compile(program, mesh=jax.make_mesh((4,), ("model",), (AxisType.Auto,)), rules=RULES)
    share = (bytes_by_device() - before) / sum(weight.nbytes for weight in program.weights.values())
    print(f"share of the weights on each device: {share}", file=sys.stderr)
    assert share.min() > 0.24 and share.max() <= 0.35
    assert_close(run(*inputs), on_one_device("bert"))


def check_a_generator_splits_its_weights_and_its_cache():
    program, prompts = exjax.load(Path(sys.argv[1], "generator.exjax")), [[5, 9, 2], [7]]
    generator = exjax.Generator(program, mesh=jax.make_mesh((2, 2), ("data", "model")), rules={"head": P("model")})
    assert generator.generate(prompts, 5) == [toy.greedy(prompt, 5) for prompt in prompts]
    head, [cache] = generator._model.loaded.program.weights["head"], generator._batch._content[0].own
    assert [array.addressable_shards[0].data.size * 2 for array in (head, cache)] == [head.size, cache.size]


def check_state_and_dropout_equal_one_devices():
    program, (x,) = load("training")
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    run = exjax.compile(program, mesh=mesh, rules={"[01].weight": P("model"), "*.running_var": P("model")})
    alone = exjax.compile(program)
    for _ in range(2):
        assert_close(run(x), alone(x))
    assert_close(dict(run.state), dict(alone.state))
    assert run.state["1.running_var"].addressable_shards[0].data.shape == (4,)
    run.state = run.state
    run.reset(), alone.reset()
    assert_close(run(x), alone(x))


def check_host_ops_and_mutated_inputs():
    program, (x,) = load("host")
    run, copy = exjax.compile(program, mesh=jax.make_mesh((4,), ("data",))), x.copy()
    assert_close(run(x), exjax.compile(program)(copy))
    np.testing.assert_array_equal(x, copy)


def check_a_bad_index_is_reported():
    program, (ids,) = load("tied")
    run = exjax.compile(program, mesh=jax.make_mesh((2, 2), ("data", "model")), rules={"head.weight": P("model")})
    assert run.program.weights["embed.weight"].addressable_shards[0].data.shape == (6, 8)
    ids[-1, -1] = 12
    with pytest.raises(exjax.ExecutionError, match="index 12 is out of range"):
        run(ids)


def check_dynamic_batches_and_inputs_from_anywhere():
    program, (x,) = load("dynamic")
    mesh, alone = jax.make_mesh((4,), ("data",)), exjax.compile(program)
    expected = [np.asarray(alone(batch)) for batch in (x, x[:3])]
    with jax.set_mesh(mesh):
        run = exjax.compile(program, mesh=mesh)
        run.warm_up(x)
        split = jax.device_put(x, P("data"))
        assert {shard.data.shape for shard in run(split).addressable_shards} == {(2, 4)}
        assert_close([run(split), run(x[:3])], expected)
    assert_close(run(jax.device_put(x, jax.local_devices()[1])), expected[0])


def check_a_folded_convolution_can_be_sharded():
    program, (x,) = load("dynamic")
    run = exjax.compile(program, mesh=jax.make_mesh((1, 4), ("data", "model")), rules={"0.weight": P("model")})
    assert run.program.weights["0.weight"].addressable_shards[0].data.shape == (2, 3, 3, 3)
    assert_close(run(x), on_one_device("dynamic"))


def check_to_jax_on_explicit_axes():
    program, (ids,) = load("tied")
    apply, params, state = exjax.to_jax(program)
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    gradient = jax.jit(jax.grad(lambda params, ids: apply(params, state, ids)[0].var()))
    expected = jax.jit(apply)(params, state, ids)[0], gradient(params, ids)
    params = jax.device_put(params, NamedSharding(mesh, P()))
    params["embed.weight"] = jax.device_put(params["embed.weight"], NamedSharding(mesh, P("model")))
    ids = jax.device_put(ids.astype(np.int32), NamedSharding(mesh, P("data")))
    result = apply(params, state, ids)[0]
    assert result.sharding.shard_shape(result.shape) == (2, 5, 12)
    assert_close(result, expected[0])
    with jax.set_mesh(mesh):
        assert_close(gradient(params, ids), expected[1])


def check_fsdp_gives_pytorchs_losses():
    program, (ids,) = load("tied")
    apply, params, state = exjax.to_jax(program, mesh=jax.make_mesh((4,), ("data",)), rules="fsdp")

    @jax.jit
    def step(params, ids):
        loss, gradients = jax.value_and_grad(lambda params: jax.numpy.sin(apply(params, state, ids)[0]).mean())(params)
        return loss, jax.tree.map(lambda weight, gradient: weight - 0.5 * gradient, params, gradients)

    for expected in np.load(Path(sys.argv[1], "losses.npy")):
        loss, params = step(params, ids)
        assert float(loss) == pytest.approx(expected, rel=1e-4)
        assert params["embed.weight"].addressable_shards[0].data.shape == (12, 2)


def check_native_layers_give_way_on_several_devices():
    program, (ids,) = load("tied")
    apply, params, state = exjax.to_jax(program)
    split = NamedSharding(jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,)), P("data"))
    gradient = jax.grad(lambda params, ids: apply(params, state, ids)[0].var())
    with mock.patch.object(training, "FEWEST_PRODUCTS", 1):
        alone, shared = (jax.jit(gradient, **options) for options in ({}, {"out_shardings": split.update(spec=P())}))
        assert ["dot_general" in fn.lower(params, ids).as_text() for fn in (alone, shared)] == [False, True]
        assert_close(shared(params, jax.device_put(ids.astype(np.int32), split)), alone(params, ids))


def check_device_picks_a_device():
    program, (ids,) = load("tied")
    for device in ("cpu:1", jax.local_devices()[1]):
        run = exjax.compile(program, device=device)
        assert run(jax.device_put(ids)).devices() == {jax.local_devices()[1]}


def check_what_cannot_be_placed_is_refused():
    program, _ = load("tied")
    mesh = jax.make_mesh((4,), ("model",))
    for options, message in [
        ({"mesh": mesh}, "name one 'data'"),
        ({"rules": RULES}, "must be a jax.sharding.Mesh"),
        ({"mesh": mesh, "device": "cpu"}, "not both"),
        ({"mesh": mesh, "rules": {"embed.weight": "model"}}, "PartitionSpec"),
        ({"mesh": mesh, "rules": {"weight": P("model")}}, "'weight' matches no weight"),
        ({"mesh": mesh, "rules": {"unused": P("model")}}, "3 does not divide into 4"),
        ({"mesh": mesh, "rules": {"head.bias": P(None, "model")}}, "only 1 dims"),
        ({"mesh": mesh, "rules": {"head.bias": P("tensor")}}, r"has the axes \('model',\)"),
    ]:
        with pytest.raises(exjax.InputError, match=message):
            exjax.compile(program, **options)


CHECKS = {name.removeprefix("check_"): check for name, check in dict(globals()).items() if name.startswith("check_")}
IN_TWO_PROCESSES = ("state_and_dropout_equal_one_devices", "host_ops_and_mutated_inputs", "a_bad_index_is_reported")


def main(checks, in_two_processes, folder, port=None, process=0):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if port else 4)
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, 2, int(process), cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    failures = {}
    for name in in_two_processes if port else checks:
        try:
            checks[name]()
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    Path(folder, f"failures-{port}-{process}.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    main(CHECKS, IN_TWO_PROCESSES, *sys.argv[1:])
