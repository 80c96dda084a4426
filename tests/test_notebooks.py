from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.selection import slow_except

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
# The others download, train or calibrate a model. The examples in the docs make the same calls on small ones.
QUICK = [path for path in NOTEBOOKS if path.stem in ("2_builder_registry_delegates", "5_sharding_and_accelerators")]


@pytest.mark.parametrize("path", slow_except(NOTEBOOKS, *QUICK), ids=lambda path: path.stem)
def test_a_notebook_runs_to_its_last_result(path):
    notebook = NotebookClient(nbformat.read(path, 4), resources={"metadata": {"path": path.parent}}).execute()
    assert [cell for cell in notebook.cells if cell.cell_type == "code"][-1].outputs
