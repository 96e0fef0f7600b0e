"""Reads PyTorch's `.bin` and `.pt` files, which takes PyTorch."""

import functools
import glob
import zipfile
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import TYPE_NAMES, Header
from jaxspec.errors import CheckpointError

NAMES = TYPE_NAMES | {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
NESTS = "state_dict", "model_state_dict", "model", "module"  # Where trainers put the weights, beside their own state.


def import_torch(purpose: str) -> Any:
    try:
        import torch
    except ImportError:
        raise CheckpointError(
            f"{purpose} takes PyTorch. Run `pip install torch`, or install jaxspec's torch extra."
        ) from None
    return torch


def read_headers(source: Source, filename: str) -> dict[str, Header]:
    """The file is mapped where its format allows. Only tensors are unpickled, so no code runs."""
    torch = import_torch(f"Reading {filename} of {source.name}")
    source.fetch([glob.escape(filename)])  # It has no header that could be fetched alone.
    path = source.path(filename)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # Those of pickle, of zip files and of PyTorch.
        is_unsafe = "GLOBAL" in str(error)
        problem = "it holds objects that could run code, which are never loaded" if is_unsafe else type(error).__name__
        mend = "Save its state_dict alone" if is_unsafe else "Download it again"
        raise CheckpointError(
            f"{filename} of {source.name} is not a whole PyTorch file of plain tensors ({problem}). {mend}, or save it "
            "as safetensors."
        ) from error
    if isinstance(content, dict):
        content = next((content[key] for key in NESTS if isinstance(content.get(key), dict)), content)
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(one, torch.Tensor) and one.layout == torch.strided and not one.is_meta
        for name, one in content.items()
    ):
        raise CheckpointError(f"{filename} of {source.name} must map names to dense tensors, as a state_dict does.")
    return {
        name: Header(functools.partial(_to_numpy, tensor), tuple(tensor.shape), NAMES.get(kind, kind))
        for name, tensor in content.items()
        for kind in [_type_of(tensor)]
    }


def _type_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _to_numpy(tensor: Any) -> np.ndarray:
    """By way of its bytes, since PyTorch knows no NumPy type for bfloat16 or FP8."""
    import torch

    data = tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).numpy()
    return data.view(jnp.dtype(_type_of(tensor))).reshape(tensor.shape)
