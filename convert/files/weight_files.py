"""Finds a folder's weight files, single or sharded, and reads their headers."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from jaxspec.convert.files import safetensors_files, torch_files
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import Header
from jaxspec.errors import CheckpointError

# These are in order of preference. Each may be sharded, with an index.
MODEL_FILES = "model.safetensors", "pytorch_model.bin"
# Trainers save these files next to the weights.
NOT_WEIGHTS = r"(\..*|training_args|optimizer|scheduler|scaler|rng_state|adapter_model|mask_embedding).*"
WRAPPERS = r"^(module\.)+|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
# Some releases of transformers save a Qwen3.5 with this prefix repeated, and with its vision encoder under it.
STRAY_PREFIXES = r"(?<=^model\.)(language_model\.)+(?=language_model\.|visual\.)"


def read_headers(
    source: Source, usual_names: tuple[str, ...] = MODEL_FILES, extra_files: Sequence[str] = ()
) -> dict[str, Header]:
    """Returns the headers by tensor name, without the prefixes that DDP, FSDP and torch.compile add."""
    headers: dict[str, Header] = {}
    places: dict[str, str] = {}
    files = _find(source, usual_names)
    unlisted = [name for name in extra_files if name not in files and source.is_available(name)]
    if unlisted and not source.weight_file:
        files += _require_files(source, unlisted, "")
    for file in files:
        reader = safetensors_files if file.endswith(".safetensors") else torch_files
        for stored, header in reader.read_headers(source, file).items():
            name = re.sub(WRAPPERS, "", re.sub(WRAPPERS, "", stored))  # One wrapper may be nested in another.
            name = re.sub(STRAY_PREFIXES, "", name)
            place = file if name == stored else f"{file} as {stored}"
            if name in headers:
                raise CheckpointError(f"{source.name} stores {name} twice, in {places[name]} and in {place}.")
            headers[name], places[name] = header, place
    return headers


def list_weight_files(source: Source) -> list[str]:
    """Returns the files that may hold the model's weights. The list may be empty."""
    listed = [name for name in source.filenames() if Path(name).suffix in Source.WEIGHT_SUFFIXES]
    return [name for name in listed if not re.fullmatch(NOT_WEIGHTS, name)]


def _find(source: Source, usual_names: tuple[str, ...]) -> list[str]:
    """Returns the weight files to read.

    An index decides if there is one. The next choices are a file with a usual name, a numbered series of shards, and
    the only weight file in the folder.
    """
    if source.weight_file:
        return [source.weight_file]
    for single in usual_names:
        if source.has(index := f"{single}.index.json"):
            shards = _files_in_index(source, index)
            # Saving a model as one file over a sharded copy can leave a stale index behind.
            if any(map(source.is_available, shards)) or not source.is_available(single):
                return _require_files(source, shards, f"{index} lists it")
        if source.is_available(single):
            return _require_files(source, [single], "")
    found = list_weight_files(source) if usual_names == MODEL_FILES else []
    found = [name for name in found if name.endswith(".safetensors")] or found
    if found and (match := re.fullmatch(r"(.+-)(\d+)(-of-(\d{1,5})\.\w+)", found[0])):
        series = [f"{match[1]}{number:0{len(match[2])}}{match[3]}" for number in range(1, int(match[4]) + 1)]
        if set(found) <= set(series):
            return _require_files(source, series, "The names of the other shards call for it")
    if len(found) == 1:
        return _require_files(source, found, "")
    if found:
        raise CheckpointError(
            f"{source.name} has several weight files ({', '.join(found[:4])}) and no index. Name the one to read."
        )
    if any(name.endswith(".gguf") for name in source.filenames()):
        raise CheckpointError(f"{source.name} holds GGUF files, which are not supported. Use the PyTorch original.")
    raise CheckpointError(f"{source.name} has no {' or '.join(usual_names)}, and no index of shards.")


def _files_in_index(source: Source, index: str) -> list[str]:
    weight_map = source.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise CheckpointError(f'{index} of {source.name} has no "weight_map" from tensors to files.')
    names = sorted(set(weight_map.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{index} of {source.name} names {name}, which is outside its folder.")
    return names


def _require_files(source: Source, names: list[str], why: str) -> list[str]:
    for name in names:
        if not source.is_available(name):
            raise CheckpointError(f"{source.name} has no {name}. {why}.")
    if not source.headers_only:
        source.fetch([glob.escape(name) for name in names])
    return names
