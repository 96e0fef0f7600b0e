"""Reads PyTorch's `.bin` and `.pt` files. This needs PyTorch."""

import functools
import glob
import zipfile
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import TYPE_NAMES, Header
from jaxspec.errors import CheckpointError

DTYPE_NAMES = TYPE_NAMES | {"int8": "I8", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
# Trainers nest the weights under one of these keys, next to their own state.
STATE_DICT_KEYS = "state_dict", "model_state_dict", "model", "module"


def import_torch(purpose: str) -> Any:
    try:
        import torch
    except ImportError:
        raise CheckpointError(
            f"{purpose} needs PyTorch. Run `pip install torch`, or install jaxspec's torch extra."
        ) from None
    return torch


def read_headers(source: Source, filename: str) -> dict[str, Header]:
    """Returns the file's tensor headers, memory-mapping it if possible. Only tensors are unpickled, so no code runs."""
    torch = import_torch(f"Reading {filename} of {source.name}")
    source.fetch([glob.escape(filename)])  # This format has no header that could be downloaded alone.
    path = source.path(filename)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # pickle, zipfile and PyTorch each raise their own errors.
        is_unsafe = "GLOBAL" in str(error)
        problem = "it holds objects that could run code, which are never loaded" if is_unsafe else type(error).__name__
        fix = "Save its state_dict alone" if is_unsafe else "Download it again"
        raise CheckpointError(
            f"{filename} of {source.name} is not a complete PyTorch file of plain tensors ({problem}). {fix}, or save "
            "it as safetensors."
        ) from error
    if isinstance(content, dict):
        content = next((content[key] for key in STATE_DICT_KEYS if isinstance(content.get(key), dict)), content)
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(one, torch.Tensor) and one.layout == torch.strided and not one.is_meta
        for name, one in content.items()
    ):
        raise CheckpointError(f"{filename} of {source.name} must map names to dense tensors, as a state_dict does.")
    return {
        name: Header(functools.partial(_to_numpy, tensor), tuple(tensor.shape), DTYPE_NAMES.get(kind, kind))
        for name, tensor in content.items()
        for kind in [_type_of(tensor)]
    }


def _type_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _to_numpy(tensor: Any) -> np.ndarray:
    """Converts a tensor through its raw bytes, because PyTorch has no NumPy dtype for bfloat16 or FP8."""
    import torch

    data = tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).numpy()
    return data.view(jnp.dtype(_type_of(tensor))).reshape(tensor.shape)
