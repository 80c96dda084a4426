import subprocess
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def test_jupyter_lab_starts():
    assert subprocess.check_output([sys.executable, "-m", "jupyterlab", "--version"]).strip()


def test_a_notebook_draws_a_program():
    notebook = NotebookClient(nbformat.read(NOTEBOOKS / "2_builder_registry_delegates.ipynb", 4)).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("text/html" in output.get("data", {}) for output in outputs)
