"""Installs into a fresh environment without torch, and runs the command outside the checkout."""

import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_a_model(tmp_path, source):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    venv.create(tmp_path / "env", with_pip=True)
    run("env/bin/pip", "install", "--no-compile", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    assert "torch" not in run("env/bin/pip", "list")
    digits = np.load(ROOT / "examples/digits/held_out.npz")
    np.savez(tmp_path / "inputs.npz", images=digits["images"].astype(np.float32))
    run("env/bin/exjax", "run", ROOT / "examples/digits/digits.pt2", "inputs.npz", "-o", "outputs.npz")
    assert (np.load(tmp_path / "outputs.npz")["output"].argmax(1) == digits["labels"]).mean() > 0.98


def test_each_extra_has_a_check():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    assert {path.stem.removeprefix("check_") for path in ROOT.glob("tests/extras/check_*.py")} == set(extras)
