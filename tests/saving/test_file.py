"""The file as a whole: valid safetensors, replaced atomically, and refused with its cause when it is bad."""

import contextlib
import json
import os
import shutil
import struct
import zipfile
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import exjax
from exjax._support.safetensors import DTYPES
from exjax.ir import InputKind, ProgramBuilder, TensorType, ops
from exjax.saving.file import checksum, read_exjax
from tests.saving.ticks import wait_for_a_tick

WEIGHT = np.array([1, 2, 3], "float32")


def scaling(weight=WEIGHT):
    b = ProgramBuilder()
    x, w = b.placeholder("x", WEIGHT), b.placeholder("w", weight, InputKind.PARAMETER)
    b.output(b.call_operator(ops.aten.mul.Tensor, (x, w)))
    return b.get_program()


@pytest.fixture
def path(tmp_path):
    exjax.save(scaling(), tmp_path / "modèle un.exjax")
    return tmp_path / "modèle un.exjax"


def edit(path, change):
    """`change(header, program)` edits the two JSON documents in place."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    program = json.loads(header["__metadata__"]["program"])
    change(header, program)
    header["__metadata__"]["program"] = json.dumps(program)
    header["__metadata__"]["crc32"] = checksum(header["__metadata__"])
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])


def test_version_1_always_loads():
    run = exjax.compile(exjax.load(Path(__file__).with_name("version_1.exjax")))
    x = np.array([[1, 2], [3, 4], [5, 6]], "float32")
    first, second = run(x), run(-x)
    assert first["y"].tolist() == [[5, 11], [11, 25], [17, 39]]
    assert second["y"].tolist() == [[0, 0]] * 3
    assert (first["rows"], run.state["calls"].item(), first["scale"].dtype) == (3, 2, jnp.bfloat16)


def test_version_3_always_loads():
    program = exjax.load(Path(__file__).with_name("version_3.exjax"), verify=True)
    assert program.attachments == {"notes": "é\n"}
    assert exjax.compile(program)(WEIGHT).tolist() == [1, 4, 9]


@pytest.mark.parametrize("name", ["version_3_quantized", "version_3_lowered", "version_4_quantized"])
def test_the_quantized_ops_of_earlier_versions_always_load(name, tmp_path):
    """An embedding, a linear layer and a convolution in 4 bits, and then a convolution, a pool and a layer on bytes."""
    exjax.save(exjax.load(Path(__file__).with_name(f"{name}.exjax")), tmp_path / "again.exjax")
    result = exjax.compile(exjax.load(tmp_path / "again.exjax"))(np.array([[[0, 1], [2, 3]]]))
    np.testing.assert_allclose(result, [[0.02880598, 0.27920994, -0.35605898]], rtol=1e-5)


@pytest.mark.parametrize("has_weight", [True, False])
def test_every_flipped_bit_of_the_header_is_noticed(tmp_path, has_weight):
    b = ProgramBuilder()
    b.output(b.placeholder("é", WEIGHT, InputKind.PARAMETER if has_weight else InputKind.USER_INPUT))
    exjax.save(replace(b.get_program(), attachments={"é": "\n"}), path := tmp_path / "m.exjax")
    content = np.fromfile(path, np.uint8)
    assert read_exjax(content)
    for bit in range(8 * (len(content) - WEIGHT.nbytes * has_weight)):
        damaged = content.copy()
        damaged[bit // 8] ^= 1 << bit % 8
        # `load` turns any error into a `FormatError`, and takes `None` for a file of another kind.
        with contextlib.suppress(exjax.FormatError, ValueError, KeyError, TypeError):
            assert read_exjax(damaged) is None, bit


def test_a_changed_graph_is_refused_by_default(path):
    path.write_bytes(path.read_bytes().replace(b"aten.mul.", b"aten.div."))
    with pytest.raises(exjax.FormatError, match="graph is damaged: it does not match its checksum"):
        exjax.load(path)


def test_safetensors_reads_it(tmp_path):
    b = ProgramBuilder()
    names = {**{name: name for name in DTYPES}, "__metadata__": "int8", "\ud800": "int8"}
    b.output([b.placeholder(name, np.ones(3, DTYPES[dtype]), InputKind.BUFFER) for name, dtype in names.items()])
    exjax.save(b.get_program(), tmp_path / "all.exjax")
    with safetensors.safe_open(tmp_path / "all.exjax", "pt") as file:
        assert file.metadata()["format_version"] == "5"
        assert len(file.keys()) == len(names)
        for name in DTYPES.keys() - {"complex128", "int4", "uint4"}:
            tensor = file.get_tensor(name)
            assert (str(tensor.dtype), tensor.tolist()) == (f"torch.{name}", [1, 1, 1])


def test_it_loads_after_safetensors_wrote_it_again(path):
    with safetensors.safe_open(path, "np") as file:
        safetensors.numpy.save_file({"w": WEIGHT * 2}, path.with_name("other"), file.metadata())
    assert exjax.compile(exjax.load(path.with_name("other")))(WEIGHT).tolist() == [2, 8, 18]


def test_saving_over_the_file_that_was_loaded(path):
    program, before = exjax.load(path), path.read_bytes()
    assert not program.weights["w"].flags.owndata
    exjax.save(program, str(path))
    assert path.read_bytes() == before
    exjax.save(scaling(-WEIGHT), path)
    assert exjax.compile(program)(WEIGHT).tolist() == [1, 4, 9]
    assert exjax.compile(exjax.load(path))(WEIGHT).tolist() == [-1, -4, -9]


def as_saved_and_without_checksums(path, weight):
    exjax.save(scaling(weight), path)
    with safetensors.safe_open(path, "np") as file:
        safetensors.numpy.save_file({"w": weight}, plain := path.with_suffix(".plain"), file.metadata())
    return path, plain


def test_a_file_that_is_overwritten_with_its_size_and_time_kept(tmp_path):
    olds, news = (as_saved_and_without_checksums(tmp_path / str(sign), sign * WEIGHT) for sign in (1, -1))
    for old, new in zip(olds, news):
        wait_for_a_tick(old)
        program, before = exjax.load(old, verify=True), old.stat()
        shutil.copyfile(new, old)
        os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(exjax.FormatError, match="overwritten since it was loaded"):
            exjax.compile(program)


def test_a_file_may_be_protected_linked_renamed_and_removed_after_loading(tmp_path):
    for path in as_saved_and_without_checksums(tmp_path / "m", WEIGHT):
        program, link, moved = exjax.load(path), tmp_path / "link", tmp_path / "moved"
        for change, *args in [(os.chmod, path, 0o400), (os.link, path, link), (os.rename, path, moved)]:
            wait_for_a_tick(path)
            change(*args)
            assert program.weights["w"].tolist() == [1, 2, 3]
        link.unlink()
        moved.unlink()
        assert program.weights["w"].tolist() == [1, 2, 3]


def test_a_failed_save_leaves_the_old_file(path):
    source, before = path.with_name("source"), path.read_bytes()
    exjax.save(scaling(-WEIGHT), source)
    program = exjax.load(source)
    source.write_bytes(b"overwritten in place")
    with pytest.raises(exjax.FormatError, match="overwritten since it was loaded"):
        exjax.save(program, path)
    assert path.read_bytes() == before
    assert set(path.parent.iterdir()) == {path, source}


def test_wrong_arguments(path):
    for program, target, message in [
        (exjax.compile(scaling()), path, r"save its \.program"),
        (path, scaling(), "a Program and then a path"),
        (scaling(), None, "takes a path"),
        (scaling(), path.parent, "not a regular file"),
        (scaling(), path.parent / "missing" / "model.exjax", "cannot write"),
    ]:
        with pytest.raises(exjax.InputError, match=message):
            exjax.save(program, target)


def nested(depth, wrap, item):
    for _ in range(depth):
        item = wrap(item)
    return item


def first_node(program):
    return program["graph"]["nodes"][0]


def in_a_branch(graph):
    node = {"name": "n", "op": "my.branch", "args": {"body": {"graph": graph}}, "types": [], "source": 0}
    return {"inputs": [], "nodes": [node], "outputs": []}


DEEP_SIZE = nested(101, lambda size: {"call": ["+", size, 1]}, {"symbol": "n"})
DEEP_TREE = nested(65, lambda tree: {"kind": "list", "children": [tree], "keys": [], "type_name": ""}, None)
DEEP_GRAPH = nested(33, in_a_branch, {"inputs": [], "nodes": [], "outputs": []})
DAMAGE = {
    "format version is 6.*upgrade exjax": lambda h, p: (h["__metadata__"].update(format_version="6"), p.clear()),
    "bare safetensors": lambda h, p: h["__metadata__"].pop("format"),
    "'w' is missing": lambda h, p: h.pop("w"),
    r"'w' is I32\[3\]": lambda h, p: h["w"].update(dtype="I32"),
    "reaches outside": lambda h, p: h["w"].update(data_offsets=[-12, 0]),
    "reaches past its end": lambda h, p: h["w"].update(data_offsets=[4, 16]),
    "an index below 2": lambda h, p: first_node(p)["args"].update(other={"value": -1}),
    "must have the arguments": lambda h, p: first_node(p)["args"].pop("other"),
    "in the place of a type": lambda h, p: first_node(p)["types"][0].update(dtype="object"),
    "past the limit of 1 TiB": lambda h, p: first_node(p)["types"][0].update(shape=[2**30, 2**30]),
    "negative": lambda h, p: first_node(p)["types"][0].update(shape=[-3]),
    "more than 100 deep": lambda h, p: first_node(p)["types"][0].update(shape=[DEEP_SIZE]),
    "more than 64 deep": lambda h, p: p["call"].update(result=DEEP_TREE),
    "more than 32 deep": lambda h, p: p["graph"]["nodes"].extend(DEEP_GRAPH["nodes"]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_file_is_refused_with_its_cause(path, message):
    edit(path, DAMAGE[message])
    with pytest.raises(exjax.ExjaxError, match=f"un.exjax: .*{message}"):
        exjax.load(path)


def test_load_checks_the_types_unless_save_has(path, monkeypatch):
    edit(path, lambda h, p: first_node(p)["types"][0].update(shape=[4]))
    with pytest.raises(exjax.SpecViolationError, match=r"gives float32\[3\]"):
        exjax.load(path)
    program = scaling()
    wrong = replace(program.graph.nodes[0], types=(TensorType("float32", (4,)),))
    program = replace(program, graph=replace(program.graph, nodes=(wrong,), outputs=wrong.outputs))
    exjax.save(program, path)
    with pytest.raises(exjax.SpecViolationError, match=r"gives float32\[3\]"):
        exjax.load(path)
    monkeypatch.setattr("exjax.saving.file.verify", lambda program: None)  # so that the wrong graph is sealed
    exjax.save(program, path)
    with pytest.raises(exjax.SpecViolationError, match=r"gives float32\[3\]"):
        exjax.load(path, verify=True)
    loaded = exjax.load(path)
    with pytest.raises(exjax.ExjaxError, match=r"float32\[4\]"):
        exjax.compile(loaded)(WEIGHT)


@pytest.mark.parametrize("length", [9, 200, -1])
def test_a_truncated_file(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(exjax.FormatError, match="truncated"):
        exjax.load(path)


@pytest.mark.parametrize("suffix", [".exjax", ".pt2"])
def test_a_damaged_weight_is_noticed_when_it_is_first_read(tmp_path, suffix):
    path, weight = tmp_path / f"model{suffix}", np.array([1.25, 2.5, 3.75], "float32")
    if suffix == ".pt2":
        torch = pytest.importorskip("torch")
        module = torch.nn.PReLU(3)
        module.weight.data = torch.from_numpy(weight)
        torch.export.save(torch.export.export(module, (torch.ones(1, 3),)), path)
    else:
        exjax.save(scaling(weight), path)
    exjax.load(path, verify=True)
    path.write_bytes(path.read_bytes().replace(weight.tobytes(), (weight + 1).tobytes()))
    program = exjax.load(path)
    reads = exjax.compile, exjax.to_jax, lambda p: p.weights, lambda p: exjax.save(p, tmp_path / "copy.exjax")
    for read in (*reads, lambda _: exjax.load(path, verify=True)):
        with pytest.raises(exjax.FormatError, match=rf"model\{suffix}: .*weight.* does not match its checksum"):
            read(program)


def test_verify_covers_every_entry_of_a_pt2(tmp_path):
    torch, path = pytest.importorskip("torch"), tmp_path / "m.pt2"
    torch.export.save(torch.export.export(torch.nn.PReLU(), (torch.ones(3),)), path, extra_files={"notes": "some"})
    exjax.load(path, verify=True)
    content = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        headers = [info.header_offset for info in archive.infolist()]
    for header in headers:
        start = header + 30 + sum(struct.unpack_from("<HH", content, header + 26))
        path.write_bytes(content[:start] + bytes([content[start] ^ 1]) + content[start + 1 :])
        with pytest.raises(exjax.FormatError, match="damaged"):
            exjax.load(path, verify=True)
