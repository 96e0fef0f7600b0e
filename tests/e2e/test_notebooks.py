"""The notebooks run in a real kernel, on a tiny model."""

from pathlib import Path

import nbformat
import pytest

from notebooks.run import execute
from tests.support import tiny

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_without_warnings_and_its_claims_hold(path, tmp_path):
    model = str(tiny.save(tiny.model(vocab_size=258, max_position_embeddings=256), tmp_path / "model"))
    notebook = execute(path, tmp_path, MODEL=model, DRAFT=model, BUDGET={"steps": 2}, CLONE=str(ROOT))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert outputs
    assert "Warning" not in printed
    assert ": False" not in printed


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_saved_after_a_whole_run(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == [*range(1, len(cells) + 1)]
    assert any(cell.outputs for cell in cells)
