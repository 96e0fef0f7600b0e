"""Gives access to a checkpoint's files, in a folder or on the hub. A file is downloaded only when it is needed."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import HFValidationError, validate_repo_id

from jaxspec.convert.files.limits import check_sizes
from jaxspec.errors import CheckpointError, OptionError
from jaxspec.utils.progress import download_bars

SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
QUANTISATION_FILE = "hf_quant_config.json"  # ModelOpt may keep its settings here, and not in config.json.
# Offline, a cached model must have those of these files that its repository has, because they change the result.
CONFIG_FILES = "config.json", "llm_backbone/config.json", "adapter_config.json", "jaxspec.json", QUANTISATION_FILE
TEXT_FILES = "generation_config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "*.jinja"
SLOW_TOKENIZER_FILES = "vocab.json", "merges.txt", "tokenizer.model"
LFS_POINTER = b"version https://git-lfs"


class Source:
    """Stands for a local folder or a hub repository. `role`, such as "draft", names it in error messages.

    With `headers_only`, no safetensors file is downloaded. `weight_file` is set if the location names one weight file.
    """

    WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")

    def __init__(self, location: str | os.PathLike, revision: str | None, role: str, *, headers_only: bool = False):
        if not isinstance(location, str | os.PathLike) or not os.fspath(location):
            raise OptionError(f"The {role} must be a hub id or a folder, not {location!r}.")
        self.name, self._revision, self._role = os.fspath(location), revision, role
        self.folder, self.headers_only = Path(os.path.expanduser(self.name)), headers_only
        self.weight_file: str | None = None
        self._related: list[Source] = []
        self.on_hub = not os.path.exists(self.folder) and isinstance(location, str) and _is_hub_id(location)
        if self.on_hub:
            if not huggingface_hub.is_offline_mode():
                self._pin_by_config()
            self._fetch_small_files()
            self._pin(self.folder)
            return
        if os.path.isfile(self.folder) and self.folder.suffix in self.WEIGHT_SUFFIXES:
            self.folder, self.weight_file = self.folder.parent, self.folder.name
        if not os.path.isdir(self.folder):
            problem = "is a file. Name the folder that holds it" if os.path.exists(self.folder) else "does not exist"
            if self.folder.suffix == ".gguf":
                problem = "is a GGUF file, which is not supported. Use the PyTorch original"
            raise CheckpointError(f"The {role} folder {self.name} {problem}.")
        if revision is not None:
            raise OptionError(f"revision applies to hub ids, but {self.name} is a folder.")
        # This is a model's top-level folder in the hub's cache, so use its main snapshot.
        if self.has("refs/main") and not self.has("config.json"):
            self.folder /= f"snapshots/{(self.folder / 'refs/main').read_text(errors='replace').strip()}"
            if not os.path.isdir(self.folder):
                raise CheckpointError(f"refs/main of {self.name} names a snapshot that is missing. Download it again.")

    @property
    def origin(self) -> str:
        """Returns a name that is safe to store: the hub id or the folder's name. A full path may be private."""
        return self.name if self.on_hub else self.folder.resolve().name

    def fetch(self, patterns: Sequence[str]) -> None:
        if self.on_hub:
            with self._translate_hub_errors(), download_bars() as bar:
                folder = huggingface_hub.snapshot_download(
                    self.name, revision=self._revision, allow_patterns=[*patterns], tqdm_class=bar
                )
            self.folder = Path(folder)

    def open_related(self, location: str | os.PathLike, revision: str | None, role: str) -> "Source":
        """Opens another source, such as a draft or a base model, with the same `headers_only` setting."""
        self._related.append(other := Source(location, revision, role, headers_only=self.headers_only))
        return other

    def with_related(self) -> list["Source"]:
        """Returns this source and every source that has been opened from it, directly or indirectly."""
        return [self, *(one for other in self._related for one in other.with_related())]

    def open_subfolder(self, subfolder: str, role: str) -> "Source":
        if not self.headers_only:
            self.fetch([f"{subfolder}/*"])
        return self.open_related(str(self.folder / subfolder), None, role)

    def remote_tensors(self, filename: str) -> dict[str, tuple[tuple[int, ...], str]]:
        """Returns the shape and dtype of each tensor in a safetensors file on the hub."""
        with self._translate_hub_errors():
            described = huggingface_hub.parse_safetensors_file_metadata(self.name, filename, revision=self._revision)
        return {name: (tuple(one.shape), one.dtype) for name, one in described.tensors.items()}

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        check_sizes(fields := self.read_json("config.json"), self.name)
        return fields

    def has(self, filename: str) -> bool:
        """Returns whether the file is on disk. A broken symlink counts, so that reading it can report the problem."""
        return os.path.isfile(path := self.folder / filename) or os.path.islink(path)

    def is_available(self, filename: str) -> bool:
        """Returns whether the file is on disk or can be downloaded."""
        return self.has(filename) or filename in self._hub_files

    def filenames(self) -> list[str]:
        """Returns the names of the top-level files that are on disk or can be downloaded."""
        return sorted({*filter(self.has, os.listdir(self.folder)), *(n for n in self._hub_files if "/" not in n)})

    def path(self, filename: str) -> Path:
        """Returns the file's path, after checking that it is readable and is not a Git LFS pointer."""
        path = self.folder / filename
        try:
            with path.open("rb") as file:
                is_pointer = file.read(len(LFS_POINTER)) == LFS_POINTER
        except OSError as error:
            problem = "it is a link to a file that is gone" if path.is_symlink() and not path.exists() else error
            raise CheckpointError(f"{filename} of {self.name} cannot be read: {problem}.") from error
        if is_pointer:
            raise CheckpointError(
                f"{filename} of {self.name} is a Git LFS pointer, not the file itself. Run `git lfs pull` there."
            )
        return path

    def read_json(self, filename: str) -> dict[str, Any]:
        if not self.has(filename):
            is_gguf = any(name.endswith(".gguf") for name in self.filenames())
            fix = "GGUF files are not supported" if is_gguf else "Name a folder that `save_pretrained` wrote"
            raise CheckpointError(f"{self.name} has no {filename}. {fix}.")
        try:
            # Pass bytes, because json then accepts a byte-order mark.
            content = json.loads(self.path(filename).read_bytes(), object_hook=_unwrap_float)
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{filename} of {self.name} cannot be read as JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{filename} of {self.name} must hold a JSON object.")
        return content

    def _pin_by_config(self) -> None:
        """Takes the commit that serves config.json, if there is one. A mirror may list a newer commit that it lacks."""
        with self._translate_hub_errors(), contextlib.suppress(EntryNotFoundError), download_bars() as bar:
            path = huggingface_hub.hf_hub_download(self.name, "config.json", revision=self._revision, tqdm_class=bar)
            self._pin(Path(path).parent)

    def _pin(self, snapshot: Path) -> None:
        """Takes the commit that a snapshot's folder is named after, so that all files come from that one commit."""
        if len(snapshot.name) == 40:
            self._revision = snapshot.name

    def _fetch_small_files(self) -> None:
        try:
            self.fetch(SMALL_FILES)
        except CheckpointError as error:
            if not isinstance(error.__cause__, huggingface_hub.errors.LocalEntryNotFoundError):
                raise
            # The hub is out of reach. Another library may have filled the cache with only the files that it reads.
            self.fetch(CONFIG_FILES)
            if self._role != "draft":  # A draft's own tokenizer and generation defaults never reach the output.
                self.fetch(TEXT_FILES)
                if not self.has("tokenizer.json"):
                    self.fetch(SLOW_TOKENIZER_FILES)

    @functools.cached_property
    def _hub_files(self) -> list[str]:
        if not self.on_hub:
            return []
        try:
            return huggingface_hub.list_repo_files(self.name, revision=self._revision)
        except Exception:  # When offline, only the cached files are available.
            return []

    @contextlib.contextmanager
    def _translate_hub_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub client raises its own errors, HTTP errors and OS errors.
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            if isinstance(error, huggingface_hub.errors.GatedRepoError):
                raise CheckpointError(
                    f"The {self._role} {self.name} is gated. Accept its terms on the hub, then run `hf auth login`."
                ) from error
            raise CheckpointError(
                f"The {self._role} {self.name!r} is not a folder, and it could not be fetched from the Hugging Face "
                f"hub ({reason}). Check the name, the revision and the network; for a gated model, run `hf auth login`."
            ) from error


def _unwrap_float(fields: dict[str, Any]) -> Any:
    """Decodes a non-finite float, which transformers writes in the form {"__float__": "Infinity"}."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def _is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True
