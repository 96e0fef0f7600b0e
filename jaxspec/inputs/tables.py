"""Reads the rows of CSV, TSV and Parquet files as records."""

import csv
import importlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxspec.errors import PromptError
from jaxspec.inputs.fields import CONTENT_FIELDS, FIELDS, NEEDS_CONTENT, field_name

DELIMITERS = ",;\t|"
BEFORE_HEADER = re.compile(rf'[{DELIMITERS}"\s]*|sep=.\n')  # This is an empty row, or Excel's note of the delimiter.
PARQUET_BATCH_ROWS = 256


def csv_rows(lines: Iterable[str], path: Path, max_cell_characters: int) -> Iterator[tuple[int, Any]]:
    """Yields each row, or the error of a bad line, with the line on which it begins. An empty cell becomes None."""
    csv.field_size_limit(max(csv.field_size_limit(), max_cell_characters))  # The default is less than a long prompt.
    numbered = itertools.dropwhile(lambda one: BEFORE_HEADER.fullmatch(one[1]), enumerate(lines, 1))
    header_line, header = next(numbered, (0, ""))
    if not header:
        return
    usual = "\t" if path.suffix.lower() == ".tsv" else ","  # A header with one column fits any delimiter.
    delimiter, names = _columns(header, f"Line {header_line} of {path}", usual + DELIMITERS)
    is_spaced = len(names) > 1 and header.count(f"{delimiter} ") == len(names) - 1
    rows = csv.reader((text for _, text in numbered), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = header_line + 1
    quoting = f"Put double quotes around a cell with {delimiter!r}, a quote or a line break, and double its own quotes."
    while True:
        try:
            if (cells := next(rows, None)) is None:
                return
            # Files that were joined end to end repeat their header.
            if "".join(cells).strip() and [*map(field_name, cells)] != names:
                if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                    raise csv.Error(f"it has {len(cells)} cells, and the header has {len(names)}")
                yield line, {name: cell or None for name, cell in zip(names, cells, strict=False)}
        except csv.Error as error:
            problem = PromptError(f"Line {line} of {path} is not a valid row: {error}. {quoting}")
            if header_line + rows.line_num > line:  # A stray quote may have joined several rows.
                raise problem from None
            yield line, problem
        line = header_line + rows.line_num + 1


def _columns(header: str, location: str, delimiters: str) -> tuple[str, list[str]]:
    """Returns the delimiter with which the header names a content field, and the names of the columns."""
    for delimiter in delimiters:
        names = [*map(field_name, next(csv.reader([header], delimiter=delimiter, skipinitialspace=True)))]
        if any(name in CONTENT_FIELDS for name in names):
            if repeated := [name for name in FIELDS if names.count(name) > 1]:
                raise PromptError(f'{location} has two columns named "{repeated[0]}". Keep one.')
            return delimiter, names
    raise PromptError(
        f"{location} must be a header, which {NEEDS_CONTENT}, but is {header.strip()!r:.80}. Start the file with a "
        "header, or name it .txt if it is plain text."
    )


def parquet_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each row with its number, from 1. Columns that no record uses, such as images, are not read."""
    try:
        arrow, parquet = map(importlib.import_module, ("pyarrow", "pyarrow.parquet"))
    except ImportError as error:
        raise PromptError(f"Reading {path} needs pyarrow ({error}). Run pip install 'jaxspec[parquet]'.") from error
    try:
        with path.open("rb") as raw, parquet.ParquetFile(raw) as file:
            names = file.schema_arrow.names
            if not any(field_name(name) in CONTENT_FIELDS for name in names):
                raise PromptError(f"{path} {NEEDS_CONTENT} as a column, but has {', '.join(names):.80}.")
            batches = file.iter_batches(PARQUET_BATCH_ROWS, columns=[one for one in names if field_name(one) in FIELDS])
            yield from enumerate((_without_nulls(row) for batch in batches for row in batch.to_pylist()), 1)
    except arrow.ArrowException as error:
        raise PromptError(f"{path} cannot be read as Parquet: {error}") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives all dicts in a column the same keys, and fills in null. A chat template would print those."""
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
