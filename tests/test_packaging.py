"""Installs into a fresh environment without torch, and runs the command outside the checkout."""

import re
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


@pytest.mark.slow
def test_the_readmes_commands_work_as_pasted(tmp_path):
    """In a new environment, into which they install torch, of several gigabytes."""
    (commands,) = re.findall(r"^```sh\n(pip install.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL | re.M)
    subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
    venv.create(tmp_path / "env", with_pip=True)
    script = f"unset PYTHONPATH; . ../env/bin/activate\n{commands}"
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path / "clone", text=True)
    assert "scatter" in printed.partition("Wrote smol.exjax")[2]


def test_each_extra_has_a_check():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    checked = {path.stem.removeprefix("check_") for path in ROOT.glob("tests/extras/check_*.py")}
    assert checked | {"convert"} == set(extras), "the README's commands check convert"
