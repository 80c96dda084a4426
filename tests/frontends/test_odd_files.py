"""Files that torch and ExecuTorch write in their less common forms: each loads, or is named."""

import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import exjax
from tests.support import Fn, assert_same, save


@pytest.mark.parametrize("stem", ["m", "extra", "models"])
def test_extra_files_are_not_models(tmp_path, stem):
    model, x = nn.Linear(2, 2), torch.ones(2)
    extra = dict.fromkeys(["models/model.json", "models/other.json", "archive_format", "data.pkl"], "{}")
    torch.export.save(torch.export.export(model, (x,)), tmp_path / f"{stem}.pt2", extra_files=extra)
    assert_same(exjax.compile(exjax.load(tmp_path / f"{stem}.pt2"))(x), model(x))


@pytest.mark.parametrize("place", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_weights_without_values_are_named(tmp_path, place):
    with place():
        model, x = nn.Linear(2, 2), torch.ones(2)
    exported = torch.export.export(model, (x,))
    torch.export.save(exported, tmp_path / "m.pt2")
    for read in (lambda: exjax.load(tmp_path / "m.pt2"), lambda: exjax.from_torch(exported)):
        with pytest.raises(exjax.ExjaxError, match=r"'weight' has no values.*meta device.*fake"):
            read()


def test_inputs_on_the_meta_device_are_only_shapes(tmp_path):
    path = save(torch.sin, (torch.ones(2, device="meta"),), tmp_path / "m.pt2")
    assert_same(exjax.compile(exjax.load(path))(torch.ones(2)), torch.ones(2).sin())


@pytest.mark.parametrize(
    ("entry", "message"),
    [("data/aotinductor/model/c.wrapper.so", "AOTInductor"), ("data/executorch/model.pte", "unzip .*model.pte")],
)
def test_a_package_of_compiled_code_is_named(tmp_path, entry, message):
    with zipfile.ZipFile(tmp_path / "m.pt2", "w") as archive:
        for name in ("archive_format", entry, "extra/models/model.json"):
            archive.writestr(f"m/{name}", "pt2")
    with pytest.raises(exjax.FormatError, match=message):
        exjax.load(tmp_path / "m.pt2")


def test_float8_e8m0_as_an_input_a_weight_and_a_result(tmp_path):
    def scaled(x, scale):
        return (x.float() * scale.float()).to(x.dtype)

    scale = torch.tensor([0.25, 1, 8]).to(torch.float8_e8m0fnu)
    exjax.save(exjax.load(save(Fn(scaled, scale=scale), (scale.clone(),), tmp_path / "m.pt2")), tmp_path / "m.exjax")
    run = exjax.compile(exjax.load(tmp_path / "m.exjax"))
    for x in (scale, np.array([0.25, 1, 8], jnp.float8_e8m0fnu)):
        np.testing.assert_array_equal(run(x), np.array([1 / 16, 1, 64], jnp.float8_e8m0fnu), strict=True)
