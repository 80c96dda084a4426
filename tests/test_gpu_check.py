"""`make gpu-check` at a tiny size, so that its first run on a GPU does not end at a typo."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu_check import generation, inference, training
from benchmarks.gpu_check.results import FAILED, NOT_REACHED, PASSED, Results

ROOT = Path(__file__).parent.parent
CUT_OFF = """
import os, pathlib, time, pytest

def test_first():
    with open(pathlib.Path(__file__).with_name("calls"), "a") as file:
        file.write("x")

def test_mended():
    assert "MENDED" in os.environ

def test_long():
    time.sleep(0 if "MENDED" in os.environ else 600)

@pytest.mark.slow
def test_slow():
    assert False

def test_of_a_cpu(on_cpu):
    assert False
"""


def check(output, *arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--tiny", "--output", output, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_every_part_passes(tmp_path):
    run = check(tmp_path, "--seconds", "3000")
    assert run.returncode == 0, run.stdout + run.stderr + (tmp_path / "timings.log").read_text()
    report = (tmp_path / "report.md").read_text()
    assert report.count("at most") == 9 and "not measured" not in report


@pytest.mark.slow
def test_a_run_that_is_cut_off_fails_and_can_be_resumed(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text(CUT_OFF)
    arguments, results = ["--parts", "tests", "--tests", tmp_path / "test_some.py"], Results(tmp_path / "tests.jsonl")

    def statuses():
        return {name.split("::")[1]: found["status"] for name, found in results.read().items() if "::" in name}

    assert check(tmp_path, *arguments, "--seconds", "45").returncode == 1
    assert statuses() == {"test_first": PASSED, "test_mended": FAILED, "test_long": NOT_REACHED}
    monkeypatch.setenv("MENDED", "1")
    assert check(tmp_path, *arguments, "--resume").returncode == 0
    assert list(statuses().values()) == [PASSED] * 3 and (tmp_path / "calls").read_text() == "x"


def test_a_wrong_answer_does_not_count():
    random = np.random.default_rng(0)
    exact, noise = random.standard_normal((2, generation.MANY, 1000))
    assert [inference.judge(exact + size * noise, exact, exact)[0] for size in (1e-5, 1e-3, np.nan)] == [1, 0, 0]
    assert [inference.judge(exact + size * noise, exact + noise / 100, exact)[0] for size in (0.015, 0.03)] == [1, 0]
    losses, level = np.array([12.0, 11.5, 11.0]), np.full(3, 12.0)
    pairs = [(losses + 0.005, losses), (level, losses), (level, level)]
    assert [training.judge(*pair)[0] for pair in pairs] == [1, 0, 0]
    least = min(generation.LEAST_SCORES.values())
    assert [generation.judge(x.argmax(1), exact, least)[0] for x in (exact, noise)] == [1, 0]
