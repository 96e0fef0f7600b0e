"""A checkpoint's files, in a folder or on the hub. Files download only when they are asked for."""

import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import HFValidationError, validate_repo_id

from jaxspec.errors import CheckpointError, OptionError

SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")


class Source:
    def __init__(self, location: str | os.PathLike, revision: str | None, role: str):
        if not isinstance(location, str | os.PathLike) or not os.fspath(location):
            raise OptionError(f"The {role} must be a hub id or a folder, not {location!r}.")
        self.name, self._revision, self._role = os.fspath(location), revision, role
        self.folder = Path(os.path.expanduser(self.name))
        self._on_hub = not os.path.exists(self.folder) and isinstance(location, str) and _is_hub_id(location)
        if self._on_hub:
            self.fetch(SMALL_FILES)
            if len(self.folder.name) == 40:  # A commit: the weights must come from the same one as the config.
                self._revision = self.folder.name
        elif not os.path.isdir(self.folder):
            problem = "is a file. Name the folder that holds it" if os.path.exists(self.folder) else "does not exist"
            raise CheckpointError(f"The {role} folder {self.name} {problem}.")
        elif revision is not None:
            raise OptionError(f"revision applies to hub ids, but {self.name} is a folder.")

    def fetch(self, patterns: Sequence[str]) -> None:
        if not self._on_hub:
            return
        try:
            folder = huggingface_hub.snapshot_download(self.name, revision=self._revision, allow_patterns=[*patterns])
        except Exception as error:  # The hub client raises its own errors, its HTTP library's and the system's.
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise CheckpointError(
                f"The {self._role} {self.name!r} is not a folder, and it could not be fetched from the Hugging Face "
                f"hub ({reason}). Check the name, the revision and the network; for a gated model, run `hf auth login`."
            ) from error
        self.folder = Path(folder)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        fields = self.read_json("config.json")
        if fields.get("quantization_config"):
            raise CheckpointError(
                f"{self.name} has a quantization_config. Use its float32, float16 or bfloat16 original."
            )
        return fields

    def has(self, filename: str) -> bool:
        return (self.folder / filename).is_file()

    def read_json(self, filename: str) -> dict[str, Any]:
        if not self.has(filename):
            raise CheckpointError(f"{self.name} has no {filename}. Name a folder that `save_pretrained` wrote.")
        try:
            # From bytes, a byte-order mark is understood.
            content = json.loads((self.folder / filename).read_bytes(), object_hook=_unwrap_float)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{filename} of {self.name} cannot be read as JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{filename} of {self.name} must hold a JSON object.")
        return content


def _unwrap_float(fields: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def _is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True
