import json
import pickle
import re
import zipfile

import numpy as np
import pytest
import torch

import exjax
from tests.support import Fn, assert_same, save

X = torch.arange(8.0).view(2, 4)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 3)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    return save(model, (X,), tmp_path_factory.mktemp("pt2") / "model.pt2", dynamic_shapes=({0: torch.export.Dim("n")},))


def rezip(source, path, edit=lambda name, data: data, rename=lambda name: name, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in old.namelist():
            if (data := edit(name, old.read(name))) is not None:
                new.writestr(rename(name), data)
    return path


def replacing(suffix, pattern, replacement):
    return lambda name, data: re.sub(pattern, replacement, data, count=1) if name.endswith(suffix) else data


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": zipfile.ZIP_DEFLATED},
        {"rename": lambda name: name.partition("/")[2]},
        {"rename": lambda name: f"outer folder/{name}"},
        {"edit": replacing("model.json", rb'"minor": \d+', b'"minor": 99')},
    ],
)
def test_a_file_as_users_keep_it_loads(model, saved, tmp_path, options):
    path = rezip(saved, tmp_path / "modèle final (2).bin", **options)
    assert_same(exjax.compile(exjax.load(str(path)))(X), model(X))


def test_weights_keep_their_strides_offsets_and_dtypes(tmp_path):
    storage = torch.arange(24.0)
    buffers = {
        "strided": storage[3::4],
        "transposed": storage.view(4, 6).t(),
        "expanded": torch.tensor([2]).expand(3),
        "empty": torch.ones(0, 2),
        "scalar": torch.tensor(True),
        "brain": storage.bfloat16()[1:],
        "wave": torch.tensor([1j]),
    }
    module = Fn(lambda **buffers: [buffer.clone() for buffer in buffers.values()], **buffers)
    assert_same(exjax.compile(exjax.load(save(module, (), tmp_path / "m.pt2")))(), module())


def test_weights_are_mapped_until_compiled_and_owned_after(model, tmp_path):
    path = save(model, (X,), tmp_path / "m.pt2")
    program = exjax.load(path)
    assert not program.weights["weight"].flags.owndata and not program.weights["weight"].flags.writeable
    run, (apply, params, state) = exjax.compile(program), exjax.to_jax(program)
    save(torch.nn.Linear(4, 3, bias=False), (X,), path)
    assert_same([run(X), apply(params, state, X)[0]], [model(X)] * 2)
    with pytest.raises(exjax.FormatError, match="overwritten since it was loaded"):
        exjax.compile(program)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path, saved: None, "No such file"),
        (lambda path, saved: path.mkdir(), "directory"),
        (lambda path, saved: path.touch(), "is empty"),
        (lambda path, saved: path.write_bytes(saved.read_bytes()[:-200]), "truncated"),
        (
            lambda path, saved: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
            "git lfs pull",
        ),
        (lambda path, saved: torch.save({"w": X}, path), "torch.save checkpoint.*torch.export.save"),
        (lambda path, saved: path.write_bytes(pickle.dumps({})), "pickle.*torch.export.save"),
        (lambda path, saved: torch.jit.trace(torch.nn.ReLU(), X).save(str(path)), "TorchScript.*torch.export.save"),
        (lambda path, saved: path.write_bytes(b"\x08\x0a\x12\x07pytorch"), "ONNX"),
        (lambda path, saved: path.write_bytes((2).to_bytes(8, "little") + b"{}"), "safetensors"),
        (lambda path, saved: path.write_text("<html>"), "not an exported program"),
    ],
)
def test_other_kinds_of_file_are_named(saved, tmp_path, write, message):
    write(tmp_path / "m.pt2", saved)
    with pytest.raises(exjax.FormatError, match=f"m.pt2.*{message}"):
        exjax.load(tmp_path / "m.pt2")


def nested_graphs(name, data):
    if not name.endswith("models/model.json"):
        return data
    exported = json.loads(data)
    graph = {**exported["graph_module"]["graph"], "inputs": [], "outputs": [], "nodes": []}
    for _ in range(40):
        inputs = [{"name": "", "arg": {"as_graph": {"name": "g", "graph": graph}}}]
        graph = {
            **graph,
            "nodes": [{"target": "torch.ops.higher_order.x", "inputs": inputs, "outputs": [], "metadata": {}}],
        }
    exported["graph_module"]["graph"]["nodes"] += graph["nodes"]
    return json.dumps(exported)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (replacing("model.json", rb'"major": 8', b'"major": 9'), "version is 9.*upgrade exjax"),
        (
            replacing("weights_config.json", rb'"sizes": \[\{"as_int": 3', b'"sizes": [{"as_int": 3000000000000'),
            "outside its storage",
        ),
        (
            replacing("weights_config.json", rb'"strides": \[\{"as_int": 4', b'"strides": [{"as_int": -4'),
            "outside its storage",
        ),
        (replacing("weights_config.json", rb'offset": \{"as_int": 0', b'offset": {"as_int": 1'), "outside its storage"),
        (
            replacing("weights_config.json", rb'"use_pickle": false', b'"use_pickle": true'),
            "pickled.*decomposi",
        ),
        (replacing("weights_config.json", rb"weight_0", b"../../weight_0"), "lacks"),
        (replacing("model.json", rb"Symbol\(", b"Abs(" * 150 + b"1" + b")" * 150 + b" * Symbol("), "nests"),
        (replacing("model.json", rb"^", b"[" * 100_000), "nests too deep"),
        (replacing("model.json", rb'"nodes"', b'"knots"'), "damaged"),
        (nested_graphs, "nest more than 32"),
        (lambda name, data: None if name.endswith("weight_1") else data, "lacks data/weights/weight_1"),
        (lambda name, data: bytes(200 * 2**20) if name.endswith("weight_0") else data, "inflates past the limit"),
    ],
)
def test_damage_is_named(saved, tmp_path, edit, message):
    with pytest.raises(exjax.FormatError, match=message):
        exjax.load(rezip(saved, tmp_path / "m.pt2", edit, compression=zipfile.ZIP_DEFLATED))


def test_sample_inputs_are_never_unpickled(model, saved, tmp_path):
    path = rezip(saved, tmp_path / "m.pt2", lambda name, data: b"not a pickle" if "sample_inputs" in name else data)
    np.testing.assert_allclose(exjax.compile(exjax.load(path))(X), model(X).detach(), rtol=1e-6)


def test_two_sizes_that_cannot_be_parsed_are_not_confused(tmp_path):
    module, shapes = Fn(lambda a, b: (a + 1, b * 2)), (({0: torch.export.Dim("n")}, {0: torch.export.Dim("m")}),)
    path = save(module, (torch.ones(3), torch.ones(4)), tmp_path / "m.pt2", dynamic_shapes=shapes)

    def edit(name, data):
        return re.sub(rb"(Symbol\([^)]*\))", rb"Mystery(\1)", data) if name.endswith("model.json") else data

    program = exjax.load(rezip(path, tmp_path / "odd.pt2", edit))
    assert "opaque" in repr(program)
    assert_same(exjax.compile(program)(torch.ones(2), torch.ones(5)), module(torch.ones(2), torch.ones(5)))


def test_frozen_parameters_are_marked(tmp_path):
    module = torch.nn.Linear(4, 3)
    module.weight.requires_grad_(False)
    for program in exjax.from_torch(module, (X,)), exjax.load(save(module, (X,), tmp_path / "m.pt2")):
        assert [(s.name, s.trainable) for s in program.graph_signature.input_specs[:2]] == [
            ("weight", False),
            ("bias", True),
        ]
