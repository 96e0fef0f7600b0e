"""Reads PyTorch's `.bin` files, which takes PyTorch."""

import zipfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxspec.errors import CheckpointError

TYPE_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int32": "I32", "int64": "I64"}


def load(path: Path, owner: str) -> dict[str, Any]:
    """The file's tensors, mapped where its format allows. Only tensors are unpickled, so no code runs."""
    try:
        import torch
    except ImportError:
        raise CheckpointError(
            f"{owner} stores {path.name}, which only PyTorch reads. Run `pip install torch`."
        ) from None
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # Those of pickle, of zip files and of PyTorch.
        raise CheckpointError(
            f"{path.name} of {owner} is not a whole PyTorch file of plain tensors ({type(error).__name__}). "
            "Download it again, or save it as safetensors."
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
        raise CheckpointError(f"{path.name} of {owner} must map names to tensors, as a state_dict does.")
    return tensors


def type_name(tensor: Any) -> str:
    """As safetensors names it."""
    name = str(tensor.dtype).removeprefix("torch.")
    return TYPE_NAMES.get(name, name)


def to_numpy(tensor: Any) -> np.ndarray:
    import torch

    tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor.view(torch.int16).numpy().view(jnp.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
