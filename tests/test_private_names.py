"""Other libraries' private names are in two modules. A missing one of torch's is explained."""

import ast
from pathlib import Path

import pytest
import torch

import exjax
from exjax._support.memory import collector_paused
from exjax.frontends import torch_private

ROOT = Path(__file__).parent.parent
# Public in Python's own library, for all their underscores.
PYTHONS = {"_asdict", "_fields", "_fields_", "_getframe", "_make", "_replace"}
# Private in JAX, for all their lack of one.
UNDOCUMENTED = {"client", "dim_var_values", "module_context", "runtime_executable"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(node):
    match node:
        case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
            yield name
        case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
            yield name


def private_uses(node, ours):
    match node:
        case ast.Import(names=names) | ast.ImportFrom(names=names):
            for alias in names:
                package, *rest = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if not package.startswith("exjax") and any(is_private(part) or package == "jaxlib" for part in rest):
                    yield ast.unparse(node)
        case ast.Attribute(value=ast.Name(id="self" | "cls")):
            pass
        case ast.Attribute(attr=name) | ast.Call(args=[_, ast.Constant(value=str(name)), *_]):
            is_foreign = (is_private(name) or name in UNDOCUMENTED) and name not in ours
            if is_foreign and (type(node) is ast.Attribute or ast.unparse(node.func).endswith(("attr", ".object"))):
                yield ast.unparse(node)


def scan(sources):
    kinds = ast.Attribute, ast.Call, ast.FunctionDef, ast.Import, ast.ImportFrom, ast.AnnAssign
    with collector_paused():
        trees = {name: ast.parse(text) for name, text in sources.items()}
        nodes = [(name, node) for name, tree in trees.items() for node in ast.walk(tree) if type(node) in kinds]
    ours = PYTHONS | {name for _, node in nodes for name in defined_names(node) if is_private(name)}
    return [f"{name}: {use}" for name, node in nodes for use in private_uses(node, ours)]


def test_no_other_module_has_a_private_name():
    paths = [path for folder in ("src", "ir", "kernels_jax") for path in (ROOT / folder).rglob("*.py")]
    assert scan({path: path.read_text("utf-8") for path in paths if not path.stem.endswith("_private")}) == []


@pytest.mark.parametrize(
    "line", ["import jax._src.core", "from jaxlib import lapack", "x._version", "getattr(x, '_name')", "x.client"]
)
def test_the_scan_finds(line):
    assert len(scan({"module": line})) == 1


def test_the_installed_torch_has_every_name():
    names = [name for name, path in torch_private._NAMES.items() if path.startswith("torch")]
    assert all(getattr(torch_private, name) is not None for name in names)


@pytest.mark.parametrize(
    "path", ["torch.export._trace.make_fx", "torch.nn.Module._get_backward_hooks", "torch.utils._pytree.keystr"]
)
def test_a_missing_name_of_torch_says_which_versions_work(monkeypatch, path):
    monkeypatch.delattr(path)
    with pytest.raises(exjax.UnsupportedError, match=rf"{path}, which torch 2\.\d+.* works with torch 2\.9 to 2\.\d+"):
        exjax.from_torch(torch.nn.ReLU(), (torch.ones(2),))


def test_a_missing_attribute_of_torch_says_which_versions_work():
    with pytest.raises(exjax.UnsupportedError, match=r"Tensor\._version, which torch .* works with torch"):
        torch_private.write_count(object())
