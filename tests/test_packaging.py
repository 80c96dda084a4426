"""Installs into a fresh environment without torch, and runs the command outside the checkout."""

import shutil
import subprocess
import sys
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


@pytest.mark.slow
def test_the_flax_extra_imports_on_the_newest_python(tmp_path):
    python = shutil.which("python3.13")
    if not python or subprocess.run([python, "-m", "venv", tmp_path], capture_output=True).returncode:
        pytest.skip("needs python3.13")
    subprocess.run([tmp_path / "bin/pip", "install", "--no-compile", f"{ROOT}[flax]"], check=True)
    subprocess.run([tmp_path / "bin/python", "-c", "from exjax.flax import Trainable"], check=True, cwd=tmp_path)
