"""Checks arrays that may be traced. The values of a traced array are unknown, so only its shape and type are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.errors import PromptError, brief


def is_known(array: Any) -> bool:
    """Returns whether this process can read the array's values."""
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def integers(name: str, value: Any, shape: str, size: int | None = None) -> Any:
    """Returns an array of integers with the axes that `shape` names, such as "[batch, length]", and `size` rows."""
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except (ValueError, TypeError):
        raise PromptError(f"{name} must be an array {shape}, so pad its rows. It is {brief(value)}.") from None
    if not jnp.issubdtype(array.dtype, jnp.integer) or array.ndim != shape.count(",") + 1 or not array.size:
        raise PromptError(f"{name} must be an array {shape} of integers, not {array.dtype} {list(array.shape)}.")
    if size is not None and len(array) != size:
        raise PromptError(f"{name} has {len(array)} entries, but token_ids has {size} rows.")
    return array


def check_range(name: str, array: Any, lowest: int, highest: int, where: Any = True) -> None:
    if is_known(array) and is_known(where):
        values = np.asarray(array)
        if len(wrong := np.argwhere(((values < lowest) | (values > highest)) & np.asarray(where))):
            place = wrong[0].tolist()
            raise PromptError(f"{name}{place} is {values[tuple(place)]}, but must be from {lowest} to {highest}.")
