"""Reads and writes a converted folder's manifest. It is written last, so a folder that has one is complete."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import FLOAT_TYPES, TYPES
from jaxspec.errors import CheckpointError
from jaxspec.numerics.quantization import TARGET_BITS
from jaxspec.utils.validation import is_integer

FILENAME, VERSION = "jaxspec.json", 2
BUNDLED = "draft"  # This is both a value of `default_draft` and the name of the subfolder that it refers to.
DEFAULT_DRAFTS = ("auto", "none", "mtp", "self", "ngram", BUNDLED)
Listing = dict[str, tuple[tuple[int, ...], str]]  # This maps each tensor's name to its shape and dtype.


@dataclasses.dataclass(frozen=True)
class Manifest:
    source: str  # This records where the model came from. Nothing is read from there.
    tensors: Listing
    default_draft: str = "auto"
    # Version 2 adds these. `quantised` maps each matrix of integers to its bits, and its dtype if it must be widened.
    quantised: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)
    quantize: str | None = None  # This is the option that the conversion had.
    fingerprint: str | None = None  # This is `Checkpoint.fingerprint` before `quantize` rounded the weights.

    def write(self, folder: Path) -> None:
        tensors = {name: {"shape": shape, "dtype": dtype} for name, (shape, dtype) in self.tensors.items()}
        fields: dict[str, Any] = {"format_version": 1, "source": self.source, "default_draft": self.default_draft}
        if self.quantised or self.quantize:  # Other folders keep version 1, so that every release reads them.
            fields |= {"format_version": 2, "quantize": self.quantize, "fingerprint": self.fingerprint}
            fields["quantised"] = {name: {"bits": bits, "dtype": kind} for name, (bits, kind) in self.quantised.items()}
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
    quantised = fields.get("quantised", {})
    checks = {
        "format_version": is_integer(version) and fields["format_version"] >= 1,
        "quantised": isinstance(quantised, dict) and all(map(_is_valid_matrix, quantised.values())),
        "quantize": fields.get("quantize") in (None, *TARGET_BITS),
        "fingerprint": isinstance(fields.get("fingerprint"), str | None),
        "default_draft": fields.get("default_draft") in DEFAULT_DRAFTS,
        "tensors": isinstance(tensors, dict) and all(map(_is_valid_entry, tensors, tensors.values())),
    }
    if problems := [field for field, is_valid in checks.items() if not is_valid]:
        raise CheckpointError(f"{FILENAME} of {source.name} has no valid {problems[0]}. Convert its source again.")
    listing = {name: (tuple(entry["shape"]), entry["dtype"]) for name, entry in fields["tensors"].items()}
    matrices = {name: (entry["bits"], entry["dtype"]) for name, entry in quantised.items()}
    later = matrices, fields.get("quantize"), fields.get("fingerprint")
    return Manifest(str(fields.get("source")), listing, fields["default_draft"], *later)


def _is_valid_matrix(entry: Any) -> bool:
    has_bits = isinstance(entry, dict) and is_integer(entry.get("bits")) and entry["bits"] in (4, 8)
    return has_bits and str(entry.get("dtype")) in FLOAT_TYPES


def _is_valid_entry(name: str, entry: Any) -> bool:
    """Checks one tensor's entry. Its name is used as a folder name, so it must not be a path to somewhere else."""
    if not re.fullmatch(r"\w[\w.-]*", name) or not isinstance(entry, dict) or not isinstance(entry.get("shape"), list):
        return False
    return str(entry.get("dtype")) in TYPES and all(is_integer(size) and size > 0 for size in entry["shape"])
