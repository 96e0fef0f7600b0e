"""Merges the rows that PEFT's `trainable_token_indices` trains into an embedding or an LM head."""

import functools
from typing import Any

import numpy as np

from jaxspec.convert.files.tensors import Header, Tensors
from jaxspec.errors import CheckpointError
from jaxspec.utils.validation import is_integer

ROWS = ".token_adapter.trainable_tokens_delta"  # Despite its name, this tensor replaces the rows.


def token_ids(setting: Any, module: str) -> Any:
    """Returns the module's ids in `trainable_token_indices`, which is a list or maps names' endings to lists."""
    if not isinstance(setting, dict):
        return setting
    return next((ids for ending, ids in setting.items() if module.endswith(ending)), None)


def replace_rows(tensors: Tensors, matrix: str, rows: Header, ids: Any) -> None:
    """Replaces the header of `matrix` with one that has the trained `rows` at `ids`."""
    if matrix not in tensors.headers or len(shape := tensors.headers[matrix].shape) != 2:
        raise CheckpointError(f"{tensors.name} lacks the matrix {matrix}, which its trainable tokens call for.")
    tensors.dtype(matrix)
    if not isinstance(ids, list) or not all(is_integer(token) and 0 <= token < shape[0] for token in ids):
        raise CheckpointError(
            f"trainable_token_indices of {tensors.name} must list ids from 0 to {shape[0] - 1} for {matrix}. If tokens "
            "were added, save the adapter with save_embedding_layers=True."
        )
    if rows.shape != (len(ids), shape[1]):
        raise CheckpointError(
            f"In {tensors.name}, the trained rows of {matrix} are {list(rows.shape)}, but trainable_token_indices "
            f"calls for {[len(ids), shape[1]]}."
        )
    tensors.headers[matrix] = Header(functools.partial(_with_rows, tensors.headers[matrix], rows, ids), shape, "F32")


def _with_rows(matrix: Header, rows: Header, ids: list[int]) -> np.ndarray:
    merged = matrix.read().astype(np.float32)
    merged[ids] = rows.read()
    return merged
