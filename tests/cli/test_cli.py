import json
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from torch import nn

import exjax
from exjax.cli import main
from tests.support import Fn, save

X, GAIN = np.linspace(-1, 1, 32, dtype=np.float32).reshape(1, 2, 4, 4), np.array([2], np.int64)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 1)

    def forward(self, x, *, gain, verbose=False):
        y = self.conv(x) * gain
        return {"file": y, "extras": (y.bfloat16(), None)}


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return Net()


@pytest.fixture(scope="module")
def model(net, tmp_path_factory):
    kwargs = {"gain": torch.from_numpy(GAIN), "verbose": False}
    return save(net, (torch.from_numpy(X),), tmp_path_factory.mktemp("cli") / "my modèle.pt2", kwargs)


@pytest.fixture
def expected(net):
    return net(torch.from_numpy(X), gain=2)["file"].detach().numpy()


@pytest.fixture
def exjax_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("named.npz", gain=GAIN, x=X.astype(np.float64))

    def command(*args, status=0):
        no_cache = ["--no-cache"] * (args[0] in ("run", "bench"))  # the cache is a setting of the whole process
        assert main([*map(str, args), *no_cache]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return command


@pytest.mark.parametrize("files", [["named.npz"], ["ordered.npz"], ["x.npy", "gain.npy"]])
def test_run_takes_arrays_by_name_or_in_order(exjax_command, model, expected, files):
    np.savez_compressed("ordered.npz", X, GAIN)
    np.save("x.npy", np.asfortranarray(X))
    np.save("gain.npy", GAIN.astype(np.int32))
    exjax_command("run", model, *files, "-o", "result")
    result = np.load("result")
    assert result.files == ["file", "extras.0"]
    np.testing.assert_allclose(result["file"], expected, atol=1e-6)
    np.testing.assert_allclose(result["extras.0"], expected, rtol=2**-8)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "`gain`, int64[1], is missing"),
        ({"x": X, "gain": GAIN, "y": X}, "no input for y"),
        ({"x": X[0], "gain": GAIN}, "`x` has the shape"),
        ({"x": X, "gain": GAIN, "verbose": True}, "fixed `verbose`"),
        ({"x": np.array([{}]), "gain": GAIN}, "pickled objects"),
    ],
)
def test_a_failure_is_one_line_and_keeps_the_old_output(exjax_command, model, tmp_path, arrays, message):
    np.savez("bad.npz", **arrays)
    (tmp_path / "out.npz").write_text("old")
    (line,) = exjax_command("run", model, "bad.npz", "-o", "out.npz", status=1).splitlines()
    assert message in line
    assert (tmp_path / "out.npz").read_text() == "old"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent.npz"], "cannot read absent.npz"),
        (["named.npz", "-o", "absent/out.npz"], "cannot write absent/out.npz"),
        (["named.npz", "-o", "named.npz"], "one of the files to read"),
    ],
)
def test_bad_paths_are_named(exjax_command, model, args, message):
    assert message in exjax_command("run", model, *args, status=1)


def test_inspect_shows_the_interface_the_delegate_and_each_kernel(exjax_command, model, tmp_path):
    text = " ".join(exjax_command("inspect", model, "--no-native", "--graph", "--html", "page.html").split())
    kernel = "aten.convolution.default (float32@0231, float32@2310, float32@0)"
    for part in [
        "x float32[1, 2, 4, 4]",
        "extras.0 bfloat16[1, 3, 4, 4]",
        "9 elements",
        "1 aten.conv2d",
        kernel,
        "Delegates: 1",
    ]:
        assert part in text
    assert "delegate.0" in (tmp_path / "page.html").read_text()


def test_names_from_a_model_stay_text(exjax_command):
    save(Fn(lambda x: {"\x1b[2J": x + 1}), (torch.ones(1),), "m.pt2")
    assert r"\x1b[2J" in exjax_command("inspect", "m.pt2")


def test_ops_lists_kernels_and_checks_a_model(exjax_command, model):
    assert "aten.add.Tensor" in exjax_command("ops").split()
    assert exjax_command("ops", "aten.conv2d.").split() == ["aten.conv2d.default", "aten.conv2d.padding"]
    assert "Every op is supported" in exjax_command("ops", model)


def test_bench_profiles_by_node_and_module(exjax_command, model, tmp_path):
    text = exjax_command("bench", model, "--runs", 2, "--profile", "--trace", "trace.json")
    assert all(part in text for part in ["median", "Measured peaks", "GFLOP/s", "By module"])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"aten.convolution.default", "aten.mul.Tensor"} & {event["args"].get("op") for event in events}


@pytest.mark.parametrize("calls", [np.stack([X, -X]), np.concatenate([X, -X])], ids=["stacked", "batched"])
def test_convert_quantizes_with_calibration_files(exjax_command, model, expected, calls):
    np.savez("calls.npz", x=calls, gain=GAIN)
    exjax_command("convert", model, "-o", "small.exjax", "--quantize", "int8", "--calibration", "calls.npz")
    small = exjax.load("small.exjax")
    assert np.int8 in [weight.dtype for weight in small.weights.values()]
    np.testing.assert_allclose(exjax.compile(small)(X, gain=GAIN)["file"], expected, atol=0.05)


def test_convert_writes_stablehlo(exjax_command, tmp_path):
    exjax_command("convert", save(torch.neg, (torch.ones(2),), "m.pt2"), "-o", "m.stablehlo")
    exported = jax.export.deserialize(bytearray((tmp_path / "m.stablehlo").read_bytes()))
    assert exported.call(np.ones(2, np.float32)).tolist() == [-1, -1]


def test_the_command_needs_no_torch_and_fills_the_compilation_cache(
    exjax_command, model, expected, tmp_path, monkeypatch
):
    monkeypatch.setenv("EXJAX_CACHE_DIR", str(tmp_path / "cache"))
    code = "import sys; sys.modules['torch'] = None; from exjax.cli import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", code, "run", model, "named.npz", "-o", "out.npz"], check=True)
    np.testing.assert_allclose(np.load("out.npz")["file"], expected, atol=1e-6)
    assert any((tmp_path / "cache/programs").iterdir())
