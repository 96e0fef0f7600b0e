"""Runs notebooks and saves them with their outputs, but without progress bars or this machine's paths."""

import argparse
from pathlib import Path

import nbclient
import nbformat


def execute(path: Path, folder: Path, **parameters: object) -> nbformat.NotebookNode:
    """`parameters` overrule those of the cell with that tag."""
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    options = {"timeout": None, "record_timing": False, "coalesce_streams": True, "store_widget_state": False}
    nbclient.NotebookClient(notebook, **options).execute(cwd=str(folder))
    tidy(notebook, folder)
    return notebook


def tidy(notebook: nbformat.NotebookNode, folder: Path) -> None:
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        for output in (output for output in cell.outputs if output.output_type == "stream"):
            output.text = output.text.replace(f"{folder.resolve()}/", "")
            if output.name == "stderr":
                lines = output.text.replace("\x1b[A", "").splitlines()
                output.text = "".join(f"{line}\n" for line in lines if line.strip() and "%|" not in line)
        cell.outputs = [output for output in cell.outputs if _lasts(output)]


def _lasts(output: nbformat.NotebookNode) -> bool:
    if output.output_type == "stream":
        return bool(output.text)
    return bool(output.data.get("text/plain")) and not any("widget" in kind for kind in output.data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", type=Path, nargs="+")
    for path in parser.parse_args().notebooks:
        print(path, flush=True)
        nbformat.write(execute(path, path.parent), path)


if __name__ == "__main__":
    main()
