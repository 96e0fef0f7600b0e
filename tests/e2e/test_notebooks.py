"""The notebooks run in a real kernel, on a tiny model."""

from pathlib import Path

import nbformat
import pytest

from notebooks.run import execute
from tests.support import tiny

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def printed(notebook):
    return "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_without_warnings_and_its_claims_hold(path, tmp_path):
    needs_grammar = "structured_outputs" in path.read_text()  # That needs an EOS token, and tools make a long prompt.
    limits = {"eos_token_id": tiny.EOS, "max_position_embeddings": 1024} if needs_grammar else {}
    built = tiny.model(vocab_size=258, **{"max_position_embeddings": 256} | limits)
    model, draft = str(tiny.save(built, tmp_path / "model")), str(tiny.save(tiny.disturbed(built), tmp_path / "draft"))
    notebook = execute(path, tmp_path, MODEL=model, DRAFT=draft, BUDGET={"steps": 2}, CLONE=str(ROOT))
    assert printed(notebook)
    assert "Warning" not in printed(notebook)
    assert ": False" not in printed(notebook)
    assert printed(notebook).count(": True") == printed(nbformat.read(path, as_version=4)).count(": True")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_saved_with_the_outputs_of_a_whole_run(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == [*range(1, len(cells) + 1)]
    assert any(cell.outputs for cell in cells)
