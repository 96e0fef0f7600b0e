"""Turns a loaded target back into tensors with their published names, and writes those as a Hugging Face folder."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxspec.convert import weights
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.contents import as_json, config_to_write
from jaxspec.convert.files import generation, staging
from jaxspec.convert.files.tensors import FLOAT_TYPES, TYPE_NAMES, Header, Tensors
from jaxspec.distributed.devices import to_host
from jaxspec.errors import CheckpointError, JaxspecError, OutputError
from jaxspec.layers.weights import SHAPES_ONLY, Matrix, split_of
from jaxspec.models.base import Target

MOST_FILE_BYTES = 5 * 10**9  # One file's tensors are in the host's memory together.


def published_tensors(target: Target, checkpoint: Checkpoint) -> dict[str, Header]:
    """Returns the weights of a target under the names and in the shapes that `checkpoint` stores them with."""
    compute, stored = target.head.compute, checkpoint.tensors.headers
    plan = checkpoint.plan(dataclasses.replace(SHAPES_ONLY, shards=compute.shards))
    located = {one.path: one for one in weights.locate(plan, checkpoint.tensors)}
    arrays = {".".join(map(str, path)): one.get_value() for path, one in nnx.to_flat_state(nnx.state(target))}
    if missing := sorted(located.keys() - arrays.keys()):
        raise CheckpointError(f"The target module lacks {weights.list_names(missing)}, which {checkpoint.name} has.")
    if unknown := sorted(arrays.keys() - located.keys()):
        raise CheckpointError(f"The target module holds {weights.list_names(unknown)}, which {checkpoint.name} lacks.")
    for path, array in arrays.items():
        if not isinstance(array, jax.Array | np.ndarray) or TYPE_NAMES.get(array.dtype.name) not in FLOAT_TYPES:
            raise CheckpointError(
                f"{path} of the target module is not an array of float32, bfloat16 or float16. A quantised target "
                "cannot be turned back into its weights. Load an unquantised checkpoint, without quantize."
            )

    @functools.lru_cache(maxsize=4)  # The tensors of a fused weight are read one after another.
    def read_all(path: str) -> dict[str, np.ndarray]:
        sources = located[path].sources
        whole = _whole_weight(located[path], arrays[path], compute.kernels.unpack)
        whole = whole.mT if plan.names.is_transposed(sources[0]) else whole
        rows = whole.reshape(-1, *stored[sources[0]].shape[1:])
        return dict(zip(sources, np.split(rows, np.cumsum([stored[name].shape[0] for name in sources])), strict=False))

    def read(path: str, name: str) -> np.ndarray:
        return read_all(path)[name]

    return {
        name: Header(functools.partial(read, path, name), stored[name].shape, TYPE_NAMES[arrays[path].dtype.name])
        for path, one in located.items()
        for name in one.sources
    }


def save(target: Target, checkpoint: Checkpoint, out: str | os.PathLike) -> None:
    path, headers = staging.output_path(out), published_tensors(target, checkpoint)
    # A stored copy of a tied matrix would now be stale, and would untie the LM head.
    tied = {*map(checkpoint.plan(SHAPES_ONLY).names.rename, ("embed_tokens.weight", "lm_head.weight"))}
    for name, header in checkpoint.tensors.headers.items():
        if name not in headers and name not in tied and header.dtype in FLOAT_TYPES:
            headers[name] = header._replace(read=functools.partial(_read_stored, checkpoint.tensors, name))
    tensors = Tensors(checkpoint.name, headers)
    fields = _with_tying(config_to_write(checkpoint.portable_fields, tensors.main_dtype), checkpoint.is_tied)

    with staging.writing(path):
        if path.exists() and any(path.iterdir()):
            raise OutputError(f"{out} exists and is not empty. Name a new folder.")
        with staging.staged(path) as stage:
            _write_tensors(tensors, stage)
            (stage / "config.json").write_bytes(as_json(fields))
            if checkpoint.generation_fields is not None:
                (stage / generation.FILENAME).write_bytes(as_json(checkpoint.generation_fields))
            if checkpoint.tokenizer is not None:
                checkpoint.tokenizer.save_pretrained(stage)


def _whole_weight(located: weights.LocatedWeight, array: Any, unpack: Callable[..., np.ndarray]) -> np.ndarray:
    """Undoes the sharding and packing of a loaded array. `located` has the weight's declared shape."""
    declared, split = located.variable.shape, split_of(located.variable)
    if isinstance(array, jax.Array) and array.is_deleted():
        raise CheckpointError(f"{located.path} of the target module has been donated. Pass the updated module.")
    shape = split.shard_shape(declared) if split else declared
    shards = np.array_split(to_host(array), split.shards if split else 1)
    if isinstance(located.variable, Matrix):
        shards = [unpack(shard, shape[-2]) for shard in shards]
    if wrong := [shard.shape for shard in shards if shard.shape != shape]:
        raise CheckpointError(f"{located.path} of the target module has shape {list(wrong[0])}, not {list(shape)}.")
    return split.join_shards(shards, declared) if split else shards[0]


def _read_stored(tensors: Tensors, name: str) -> np.ndarray:
    try:
        return tensors.read(name)
    except (JaxspecError, OSError, KeyError) as error:
        raise CheckpointError(f"{name} must be copied from {tensors.name}, which has changed: {error}") from error


def _with_tying(fields: dict[str, Any], is_tied: bool) -> dict[str, Any]:
    """Returns the config with the tying that the target has, which the stored tensors may have decided."""
    nested = {name: _with_tying(fields[name], is_tied) for name in ("text_config", "llm_config") if fields.get(name)}
    return fields | nested | {"tie_word_embeddings": is_tied}


def _write_tensors(tensors: Tensors, folder: Path) -> None:
    files = split_state_dict_into_shards_factory(
        tensors.headers,
        get_storage_size=lambda header: math.prod(header.shape) * FLOAT_TYPES[header.dtype].itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=MOST_FILE_BYTES,
    )
    for filename, names in files.filename_to_tensors.items():
        arrays = {name: np.asarray(tensors.read(name), order="C") for name in names}
        try:
            save_file(arrays, folder / filename, {"format": "pt"})
        except SafetensorError as error:  # It reports a full disk in this way.
            raise OSError(error) from error
    if files.is_sharded:
        index = {"metadata": files.metadata, "weight_map": files.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_bytes(as_json(index))
