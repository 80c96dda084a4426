"""Nothing that is saved or shown has the folders of the machine that exported the model."""

import importlib
import sys
from dataclasses import replace

import numpy as np
import pytest

import exjax
from exjax_ir.graph import Source
from tests.saving.test_file import edit, scaling

PATHS = {
    "/home/ada/.venv/lib/python3.11/site-packages/timm/layers/mlp.py": "timm/layers/mlp.py",
    "/usr/lib/python3/dist-packages/pkg/net.py": "pkg/net.py",
    r"C:\Users\ada\env\Lib\site-packages\pkg\net.py": "pkg/net.py",
    "/home/ada/train.py": "train.py",
    r"C:\Users\ada\train.py": "train.py",
    r"\\server\ada\train.py": "train.py",
    "../../ada/train.py": "train.py",
    "~ada/train.py": "train.py",
    "/tmp/ipykernel_41/2716.py": "2716.py",
    "<eval_with_key>.3 from /home/ada/net.py:7 in forward": "net.py:7 in forward",
    "<ipython-input-3-1f>": "<ipython-input-3-1f>",
    "models/net.py": "models/net.py",
    "": "",
}
NET = """import torch
class Net(torch.nn.Module):
    def forward(self, x, at):
        return torch.index_select(x, 0, at)
"""


@pytest.mark.parametrize("path", PATHS)
def test_a_source_keeps_only_the_end_of_its_path(path):
    source = Source(path, 7)
    assert source.file == replace(source, line=8).file == PATHS[path]


def test_an_old_file_loses_its_paths_when_it_is_saved_again(tmp_path):
    def as_version_2(header, program):
        header["__metadata__"]["format_version"] = "2"
        program["sources"] = [["/home/ada/train.py", 7, "x * w", ""]]

    exjax.save(scaling(), path := tmp_path / "m.exjax")
    edit(path, as_version_2)
    exjax.save(exjax.load(path), path)
    assert b"ada/" not in path.read_bytes()
    assert str(exjax.load(path).graph.nodes[0].source) == "train.py:7 `x * w`"


def test_stablehlo_names_its_nodes_and_no_file():
    exported = exjax.to_stablehlo(scaling())
    assert "/mul" in exported.mlir_module()
    assert ".py" not in exported.mlir_module() and b".py" not in exported.serialize()


@pytest.mark.parametrize("through_file", [False, True])
def test_an_export_keeps_the_path_within_its_project(tmp_path, monkeypatch, request, through_file):
    torch = pytest.importorskip("torch")
    (tmp_path / "ada/project/nets").mkdir(parents=True)
    (tmp_path / "ada/project/nets/small.py").write_text(NET)
    monkeypatch.syspath_prepend(tmp_path / "ada/project")
    model, inputs = importlib.import_module("nets.small").Net(), (torch.ones(3), torch.tensor([1]))
    request.addfinalizer(lambda: [sys.modules.pop(name) for name in ("nets", "nets.small")])
    if through_file:
        torch.export.save(torch.export.export(model, inputs), tmp_path / "m.pt2")
    program = exjax.load(tmp_path / "m.pt2") if through_file else exjax.from_torch(model, inputs)
    exjax.save(program, tmp_path / "m.exjax")
    for text in ((tmp_path / "m.exjax").read_bytes().decode(errors="replace"), program._repr_html_()):
        assert "nets/small.py" in text and "project/" not in text
    with pytest.raises(exjax.ExecutionError, match=r"at nets/small\.py:4"):
        exjax.compile(program)(np.ones(3, "f"), np.array([5]))
