"""Runs notebooks and saves them with their outputs, but without progress bars or anything else that passes."""

import argparse
import re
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
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if _lasts(output)]
    return notebook


def _lasts(output: nbformat.NotebookNode) -> bool:
    if output.output_type == "stream":
        output.text = re.sub(r"(?m)^.*\d%\|.*\n?", "", output.text)
        return bool(output.text.strip())
    return bool(output.data.get("text/plain")) and not any("widget" in kind for kind in output.data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", type=Path, nargs="+")
    for path in parser.parse_args().notebooks:
        print(path, flush=True)
        nbformat.write(execute(path, path.parent), path)


if __name__ == "__main__":
    main()
