"""Reads and writes a converted folder's manifest. It is written last, so a folder that has one is complete."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import TYPES
from jaxspec.errors import CheckpointError
from jaxspec.utils.validation import is_integer

FILENAME, VERSION = "jaxspec.json", 1
BUNDLED = "draft"  # This is both a value of `default_draft` and the name of the subfolder that it refers to.
DEFAULT_DRAFTS = ("auto", "none", "mtp", "self", "ngram", BUNDLED)
Listing = dict[str, tuple[tuple[int, ...], str]]  # This maps each tensor's name to its shape and dtype.


@dataclasses.dataclass(frozen=True)
class Manifest:
    source: str  # This records where the model came from. Nothing is read from there.
    tensors: Listing
    default_draft: str = "auto"

    def write(self, folder: Path) -> None:
        tensors = {name: {"shape": shape, "dtype": dtype} for name, (shape, dtype) in self.tensors.items()}
        fields = {"format_version": VERSION, "source": self.source, "default_draft": self.default_draft}
        unfinished = folder / f"{FILENAME}.partial"
        unfinished.write_text(json.dumps(fields | {"tensors": tensors}) + "\n")
        unfinished.replace(folder / FILENAME)


def read(source: Source) -> Manifest | None:
    """Returns the source's manifest, or None if the source is not a converted folder."""
    if not source.has(FILENAME):
        return None
    fields = source.read_json(FILENAME)
    version, tensors = fields.get("format_version"), fields.get("tensors")
    if is_integer(version) and fields["format_version"] > VERSION:
        raise CheckpointError(
            f"{source.name} is in format version {version}, and this jaxspec reads up to {VERSION}. Upgrade jaxspec."
        )
    checks = {
        "format_version": is_integer(version) and version == VERSION,
        "default_draft": fields.get("default_draft") in DEFAULT_DRAFTS,
        "tensors": isinstance(tensors, dict) and all(map(_is_valid_entry, tensors, tensors.values())),
    }
    if problems := [field for field, is_valid in checks.items() if not is_valid]:
        raise CheckpointError(f"{FILENAME} of {source.name} has no valid {problems[0]}. Convert its source again.")
    listing = {name: (tuple(entry["shape"]), entry["dtype"]) for name, entry in fields["tensors"].items()}
    return Manifest(str(fields.get("source")), listing, fields["default_draft"])


def _is_valid_entry(name: str, entry: Any) -> bool:
    """Checks one tensor's entry. Its name is used as a folder name, so it must not be a path to somewhere else."""
    if not re.fullmatch(r"\w[\w.-]*", name) or not isinstance(entry, dict) or not isinstance(entry.get("shape"), list):
        return False
    return str(entry.get("dtype")) in TYPES and all(is_integer(size) and size > 0 for size in entry["shape"])
