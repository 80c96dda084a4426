from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))


def as_case(path):
    downloads = "from_transformers(" in path.read_text("utf-8")
    return pytest.param(path, marks=[pytest.mark.slow] * downloads)


@pytest.mark.parametrize("path", list(map(as_case, NOTEBOOKS)), ids=lambda path: path.stem)
def test_a_notebook_runs_to_its_last_result(path):
    notebook = NotebookClient(nbformat.read(path, 4), resources={"metadata": {"path": path.parent}}).execute()
    assert [cell for cell in notebook.cells if cell.cell_type == "code"][-1].outputs
