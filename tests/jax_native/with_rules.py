"""Checks of "fsdp" and "tensor" on four devices, or on those of two processes. `test_rules.py` runs this file."""

import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import exjax
from exjax._support import deferred
from exjax._support.weights import place
from exjax_ir.arrays import to_numpy
from tests.jax_native.on_meshes import assert_close, main

STEPS, RATE = 3, 1e-2
# For each model, the layers that are split by their rows, and the tables of tokens that it looks up in.
ALL_REDUCES = {"hand": 3, "gpt2": 3, "bert": 2, "t5": 7, "vit": 2, "llama": 5, "mixtral": 3}


def load(name):
    """The program, its arguments, and what PyTorch gives: the `result`, or the `losses` of some steps."""
    with np.load(Path(sys.argv[1], f"{name.partition('-')[0]}.npz")) as file:
        arrays = dict(file)
    expected = {key: arrays.pop(key, None) for key in ("result", "losses", "trained")}
    return exjax.load(Path(sys.argv[1], f"{name}.exjax")), arrays, expected


def mesh_of(explicit=True, **sizes):
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types)


def share(arrays):
    """How much of these arrays a device holds."""
    leaves = jax.tree.leaves(arrays)
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves) / sum(leaf.nbytes for leaf in leaves)


def collectives(text, kind):
    """The shapes of their results, but for those of flags."""
    results = re.findall(rf"= (\S+|\(.*?\)) {kind}(?:-start)?\(", text)
    return [tuple(map(int, sizes.split(","))) for sizes in re.findall(r"\d\[([\d,]+)\]", " ".join(results))]


def compiled_text(run):
    (executable,) = run._loaded.executors["forward"].regions[0].executables.values()
    return executable.code.compiled.as_text()


def split_by_tensor(name, rules="tensor"):
    """The weights and the first result, after checking that the devices exchange no weight."""
    program, arguments, _ = load(name)
    apply, weights, state = exjax.to_jax(program, mesh=mesh_of(model=4), rules=rules, trainable=False)
    compiled = jax.jit(apply).lower(weights, state, **arguments).compile()
    moved = {
        shape for kind in ("all-gather", "all-reduce", "all-to-all") for shape in collectives(compiled.as_text(), kind)
    }
    matrices = {weight.shape[-2:] for weight in weights.values() if weight.ndim > 1 and share(weight) < 1}
    assert not {shape[-2:] for shape in moved} & matrices
    return weights, jax.tree.leaves(compiled(weights, state, **arguments)[0])[0], compiled.as_text()


def megatron(name):
    weights, result, text = split_by_tensor(name)
    assert len(collectives(text, "all-reduce")) == ALL_REDUCES[name]
    assert share(weights) < 0.6
    assert_close(result, load(name)[2]["result"])


def narrow(name):
    """As on one device, with every array in the type that the file has."""
    program, arguments, _ = load(name)
    weights, result, _ = split_by_tensor(name)
    for key, weight in weights.items():
        if share(weight) < 1:
            assert weight.dtype == program.weights[key].dtype and weight.shape == program.weights[key].shape
    large = [weight for key, weight in weights.items() if re.search(r"(q|o|up|down)_proj(.weight)?(_int)?$", key)]
    assert share(large) == 0.25
    alone = jax.tree.leaves(exjax.compile(program, native=False)(**arguments))[0]
    np.testing.assert_allclose(result, alone, atol=1e-3 * np.abs(alone).max())


def check_patterns_name_the_floats_of_quantized_weights():
    rules = {"w1": P(None, "model"), "w2": P("model"), "down.*t": P(None, "model"), "gate_up.*": P("model", None)}
    for scheme, scales in [("int8", P()), ("int4", P(None, "model"))]:
        program, arguments, _ = load(f"hand-{scheme}")
        run = exjax.compile(program, mesh=mesh_of(model=4), rules=rules)
        specs = {name: weight.sharding.spec for name, weight in run.program.weights.items()}
        # The integers of a K × N matrix are N × K.
        assert specs["w1_int"] == specs["gate_up.weight_int"] == P("model", None)
        assert specs["w2_int"] == specs["down.weight_int"] == P(None, "model")
        assert specs["w1_scale"][0] == "model" and specs.get("down.weight_scale", P()) == scales
        assert_close(run(**arguments), np.asarray(exjax.compile(program, native=False)(**arguments)))


def check_patterns_go_before_names():
    program, arguments, expected = load("llama")
    run = exjax.compile(program, mesh=mesh_of(data=2, model=2), rules=["fsdp", "tensor", {"*.q_proj.*": P()}])
    shares = {name: share(weight) for name, weight in run.program.weights.items()}
    assert shares["model.layers.0.self_attn.k_proj.weight"] == 0.25 and not any(
        part < 1 for name, part in shares.items() if "q_proj" in name
    )
    assert_close(run(**arguments).logits, expected["result"])


def check_a_type_to_compute_in_is_the_type_that_is_held():
    program, arguments, expected = load("hand")
    apply, weights, state = exjax.to_jax(
        program, mesh=mesh_of(model=4), rules="tensor", trainable=False, dtype="bfloat16"
    )
    assert weights["qkv.weight"].dtype == "bfloat16" and share(weights["qkv.weight"]) == 0.25
    np.testing.assert_allclose(np.float32(apply(weights, state, **arguments)[0]), expected["result"], atol=0.1)


def check_a_stack_of_split_weights_is_made_once():
    program, arguments, expected = load("stacked")
    run = exjax.compile(program, mesh=mesh_of(model=4), rules="tensor")
    assert sorted(w.sharding.shard_shape(w.shape) for w in run.program.weights.values()) == [(3, 4, 8), (3, 8, 4)]
    assert_close(run(**arguments), expected["result"])


def trains_as_pytorch_does(rules, explicit, sizes, **options):
    program, arguments, expected = load("llama")
    layer = exjax.to_flax(program, mesh=mesh_of(explicit, **sizes), rules=rules, **options)
    optimizer = nnx.Optimizer(layer, optax.adam(RATE, eps=1e-4), wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer, ids):
        loss, gradients = nnx.value_and_grad(lambda layer: layer(ids, labels=ids).loss)(layer)
        optimizer.update(layer, gradients)
        return loss, gradients

    losses, gradients = zip(*(step(layer, optimizer, arguments["input_ids"]) for _ in range(STEPS)))
    np.testing.assert_allclose(list(map(float, losses)), expected["losses"], rtol=1e-4)
    most = 0.33 if rules == "tensor" else 0.26  # two heads of keys stay whole on four devices
    assert max(map(share, [nnx.state(layer, nnx.Param), nnx.state(optimizer), gradients[-1]])) < most
    return layer, expected


def check_fsdp_trains_and_gives_its_weights_back():
    layer, expected = trains_as_pytorch_does("fsdp", True, {"data": 4})
    path = Path(sys.argv[1], f"trained-{jax.process_index()}.exjax")
    exjax.save(layer, path)
    head = layer.lm_head.weight.get_value()
    programs = exjax.from_flax(layer), exjax.load(path), load("llama")[0].with_weights({"lm_head.weight": head})
    for weights in (*(program.weights for program in programs), exjax.to_state_dict(layer)):
        np.testing.assert_allclose(to_numpy(weights["lm_head.weight"]), expected["trained"], atol=1e-4)


def check_fsdp_splits_the_batch():
    """Weights are gathered, and no device has the activations of all 20 rows."""
    program, _, _ = load("llama")
    ids = np.arange(20 * 7).reshape(20, 7) % 99
    for explicit, options in [(True, {}), (False, {"remat": True}), (True, {"remat": True, "scan": True})]:
        apply, params, state = exjax.to_jax(program, mesh=mesh_of(explicit, data=4), rules="fsdp", **options)

        def loss(params, ids, apply=apply, state=state):
            logits = apply(params, state, ids)[0].logits
            return optax.softmax_cross_entropy(logits, jax.nn.one_hot(ids, 128)).mean()

        compiled = jax.jit(jax.grad(loss)).lower(params, ids).compile()
        assert (384, 128) in collectives(compiled.as_text(), "all-gather")
        assert re.search(r"f32\[(35|5,7),384\]", compiled.as_text())
        assert not re.search(r"f32\[(140|20,7),(96|128|384)\]", compiled.as_text())
        assert share(compiled(params, ids)) < 0.26


def check_a_table_on_two_axes_leaves_the_batch_split():
    program, _, _ = load("llama")
    ids, mesh = np.arange(20 * 7).reshape(20, 7) % 99, mesh_of(data=2, model=2)
    apply, params, state = exjax.to_jax(program, mesh=mesh, rules=["fsdp", "tensor"], scan=True, dtype="bfloat16")
    compiled = jax.jit(jax.grad(lambda params, ids: apply(params, state, ids, labels=ids)[0].loss)).lower(params, ids)
    compiled = compiled.compile()
    assert not re.search(r"f(16|32)\[(140|20,7),(64|128)\]", compiled.as_text())
    assert share(compiled(params, ids)["model.embed_tokens.weight"]) == 0.25


def check_fsdp_splits_the_batch_in_inference():
    program, arguments, expected = load("llama")
    run = exjax.compile(program, mesh=mesh_of(data=4), rules="fsdp")
    assert_close(run(**arguments).logits, expected["result"])
    gathered = collectives(compiled_text(run), "all-gather")
    assert (384, 128) in gathered and (24, 128) not in gathered


def check_a_shard_of_joined_weights_reads_only_its_parts():
    whole, read = np.arange(3 * 8 * 4, dtype=np.float32).reshape(3, 8, 4), []

    def watched(part):
        return deferred.Deferred(part.shape, part.dtype, lambda a, b: read.append(part[a:b].size) or part[a:b])

    halves = [deferred.Stacked([*map(watched, half)], np.float32) for half in np.split(whole, 2, axis=1)]
    weight = deferred.as_type(deferred.Joined(halves, 1, np.float32), np.float16)
    placed = place(weight, NamedSharding(mesh_of(model=4), P(None, "model")))
    np.testing.assert_array_equal(placed, whole.astype(np.float16), strict=True)
    assert sum(read) == whole.size


def check_a_last_layer_gathers_its_result_and_not_its_weight():
    program, arguments, expected = load("linear")
    run = exjax.compile(program, mesh=mesh_of(model=4), rules="tensor")
    assert_close(run(**arguments), expected["result"])
    for text in compiled_text(run), split_by_tensor("linear")[2]:
        assert collectives(text, "all-gather") == [(1, 24)]


def check_callbacks_and_closed_over_weights():
    """A callback asks of a mesh what cuDNN does."""
    program, arguments, expected = load("hand")
    for explicit in True, False:
        apply, params, state = exjax.to_jax(program, mesh=mesh_of(explicit, data=4), rules="fsdp")

        def function(params, x, apply=apply, state=state):
            return apply(params, state, x=x)[0], jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), np.float32), 0.0)

        assert_close(jax.jit(function)(params, arguments["x"])[0], expected["result"])
        closed = jax.jit(lambda x, apply=apply, params=params, state=state: apply(params, state, x=x)[0])
        assert_close(closed(arguments["x"]), expected["result"])


def check_dropout_draws_as_on_one_device():
    program, arguments, _ = load("hand-training")
    layers = exjax.to_flax(program), exjax.to_flax(program, mesh=mesh_of(data=2, model=2), rules=("fsdp", "tensor"))
    call = nnx.jit(lambda layer, x: layer(x))
    draws = [[to_numpy(call(layer, arguments["x"])) for _ in range(2)] for layer in layers]
    np.testing.assert_allclose(*draws, atol=1e-4)
    assert np.abs(draws[1][0] - draws[1][1]).max() > 0.01


def check_a_new_module_and_optimizer_resume_from_orbax():
    import orbax.checkpoint as ocp

    (program, arguments, _), mesh = load("hand-training"), mesh_of(data=4)

    def start():
        layer = exjax.to_flax(program, mesh=mesh, rules="fsdp")
        with jax.set_mesh(mesh):
            return layer, nnx.Optimizer(layer, optax.adam(RATE), wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        loss, gradients = nnx.value_and_grad(lambda layer: layer(arguments["x"]).var())(layer)
        optimizer.update(layer, gradients)
        return loss

    old, new, path = start(), start(), Path(sys.argv[1], "orbax")
    step(*old)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, nnx.state(old))
        checkpointer.wait_until_finished()
        nnx.update(new, checkpointer.restore(path, nnx.state(new)))
    assert [float(step(*new)) for _ in range(2)] == [float(step(*old)) for _ in range(2)]
    assert np.isfinite(to_numpy(new[0](arguments["x"]))).all()


def check_a_process_reads_only_its_shards():
    program, _, _ = load("llama")
    asked = {name: [] for name in ("model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight")}

    def watched(name, weight):
        def rows(start, stop):
            asked[name].append(range(start, stop))
            return weight[start:stop]

        return deferred.Deferred(weight.shape, weight.dtype, rows) if name in asked else weight

    weights = {name: watched(name, weight) for name, weight in program.weights.items()}
    program = replace(program, weights=weights, methods={}, call=replace(program.call, overloads=()))
    variants = {}, {"dtype": "bfloat16", "trainable": False}, {"dtype": "bfloat16", "scan": True}
    for load_it in exjax.compile, *(partial(exjax.to_jax, **options) for options in variants):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(deferred.blocks, "__defaults__", (2**14,))
            load_it(program, mesh=mesh_of(model=4), rules="tensor")
        by_rows, by_columns = asked.values()
        assert sum(map(len, by_rows)) == 384 // jax.process_count()
        assert max(map(len, by_columns)) <= 128 // 4
        by_rows.clear(), by_columns.clear()


def check_what_cannot_be_split_is_refused():
    program, _, _ = load("hand")
    three = jax.make_mesh((3,), ("model",), devices=jax.devices()[:3])
    for options, message in [
        ({"mesh": mesh_of(model=4), "rules": "fsdp"}, r"axis named 'data', and the mesh has the axes \('model',\)"),
        ({"mesh": mesh_of(data=4), "rules": "tensor"}, "axis named 'model'"),
        ({"mesh": mesh_of(data=4), "rules": "zero"}, 'must be "fsdp", "tensor", a dict'),
        ({"mesh": three, "rules": "tensor"}, "would split nothing.*into 3 parts"),
        ({"rules": "fsdp"}, "must be a jax.sharding.Mesh"),
    ]:
        for function in exjax.compile, exjax.to_jax, exjax.to_flax:
            with pytest.raises(exjax.InputError, match=message):
                function(program, **options)


CHECKS = {name.removeprefix("check_"): check for name, check in dict(globals()).items() if name.startswith("check_")}
CHECKS |= {f"{name}_is_split_as_in_megatron": partial(megatron, name) for name in ALL_REDUCES}
CHECKS |= {
    f"{name}_stays_narrow": partial(narrow, name) for name in ("llama-int8", "llama-half", "mixtral-int4", "gguf")
}
CHECKS |= {
    "tensor_trains": partial(trains_as_pytorch_does, "tensor", False, {"model": 4}),
    "scan_trains": partial(trains_as_pytorch_does, ("fsdp", "tensor"), True, {"data": 2, "model": 2}, scan=True),
    "both_train": partial(trains_as_pytorch_does, ("fsdp", "tensor"), False, {"data": 2, "model": 2}, remat=True),
}
IN_TWO_PROCESSES = (
    "fsdp_trains_and_gives_its_weights_back",
    "both_train",
    "a_process_reads_only_its_shards",
    "dropout_draws_as_on_one_device",
)

if __name__ == "__main__":
    main(CHECKS, IN_TWO_PROCESSES, *sys.argv[1:])
