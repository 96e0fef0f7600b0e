"""Finds a folder's weight files, single or sharded, and reads their headers."""

import glob
import re
from pathlib import Path

from jaxspec.convert.files import safetensors_files, torch_files
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import Header
from jaxspec.errors import CheckpointError

MODEL_FILES = "model.safetensors", "pytorch_model.bin"  # In order of preference. Each may have an index instead.
# What trainers keep beside the weights.
NOT_WEIGHTS = r"(\..*|training_args|optimizer|scheduler|scaler|rng_state|adapter_model|mask_embedding).*"
WRAPPERS = r"^(module\.)+|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."


def read_headers(source: Source, usual_names: tuple[str, ...] = MODEL_FILES) -> dict[str, Header]:
    """By each tensor's name, without what DDP, FSDP and torch.compile add to it."""
    headers: dict[str, Header] = {}
    places: dict[str, str] = {}
    for file in _find(source, usual_names):
        reader = safetensors_files if file.endswith(".safetensors") else torch_files
        for stored, header in reader.read_headers(source, file).items():
            name = re.sub(WRAPPERS, "", re.sub(WRAPPERS, "", stored))  # Either may wrap the other.
            place = file if name == stored else f"{file} as {stored}"
            if name in headers:
                raise CheckpointError(f"{source.name} stores {name} twice, in {places[name]} and in {place}.")
            headers[name], places[name] = header, place
    return headers


def find_if_any(source: Source) -> list[str]:
    """The model's weight files, with no error if there are none."""
    listed = [name for name in source.filenames() if Path(name).suffix in Source.WEIGHT_SUFFIXES]
    return [name for name in listed if not re.fullmatch(NOT_WEIGHTS, name)]


def _find(source: Source, usual_names: tuple[str, ...]) -> list[str]:
    """An index decides which files count. Without one, a file with a usual name does, or else the only one there is."""
    if source.weight_file:
        return [source.weight_file]
    for single in usual_names:
        if source.has(index := f"{single}.index.json"):
            shards = _indexed(source, index)
            # Saving a model as one file over its shards can leave their index behind.
            if any(map(source.offers, shards)) or not source.offers(single):
                return _all_present(source, shards, f"{index} lists it")
        if source.offers(single):
            return _all_present(source, [single], "")
    found = find_if_any(source) if usual_names == MODEL_FILES else []
    found = [name for name in found if name.endswith(".safetensors")] or found
    if found and (match := re.fullmatch(r"(.+-)(\d+)(-of-(\d{1,5})\.\w+)", found[0])):
        series = [f"{match[1]}{number:0{len(match[2])}}{match[3]}" for number in range(1, int(match[4]) + 1)]
        if set(found) <= set(series):
            return _all_present(source, series, "The names of the other shards call for it")
    if len(found) == 1:
        return _all_present(source, found, "")
    if found:
        raise CheckpointError(
            f"{source.name} has several weight files ({', '.join(found[:4])}) and no index. Name the one to read."
        )
    if any(name.endswith(".gguf") for name in source.filenames()):
        raise CheckpointError(f"{source.name} holds GGUF files, which are not supported. Use the PyTorch original.")
    raise CheckpointError(f"{source.name} has no {' or '.join(usual_names)}, and no index of shards.")


def _indexed(source: Source, index: str) -> list[str]:
    weight_map = source.read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise CheckpointError(f'{index} of {source.name} has no "weight_map" from tensors to files.')
    names = sorted(set(weight_map.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{index} of {source.name} names {name}, which is outside its folder.")
    return names


def _all_present(source: Source, names: list[str], why: str) -> list[str]:
    for name in names:
        if not source.offers(name):
            raise CheckpointError(f"{source.name} has no {name}. {why}.")
    if not source.headers_only:
        source.fetch([glob.escape(name) for name in names])
    return names
