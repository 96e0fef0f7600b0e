"""Compares a GPU kernel with its XLA reference on a small input, to catch a compiler or driver that breaks it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.errors import KernelError

# A case takes a kernel or its reference, and the dtype of the activations. It returns the operation's results.
Case = Callable[[Callable[..., Any], str], Any]
TOLERANCES = {"bfloat16": 2e-2, "float32": 1e-4}  # The two dtypes use different instructions, so both are checked.


def compare(case: Case, kernel: Callable[..., Any], reference: Callable[..., Any], dtype: str) -> float:
    """Returns the largest difference between the results, and raises `KernelError` if it is more than rounding."""
    actual, expected = (jax.tree.leaves(case(function, dtype)) for function in (kernel, reference))
    pairs = zip(actual, expected, strict=True)
    difference = float(np.max([np.abs(np.asarray(a, float) - np.asarray(b, float)).max() for a, b in pairs]))
    if not difference <= TOLERANCES[dtype]:  # A NaN fails too.
        raise KernelError(f"its {dtype} result differs from the XLA reference by {difference:.3g}")
    return difference


def attention_case(
    attend: Callable[..., Any],
    dtype: str,
    *,
    starts: tuple[int, ...] = (3, 150),
    width: int = 5,
    heads: tuple[int, int] = (8, 2),
    dim: int = 128,
    **options: Any,
) -> jax.Array:
    """Attends over sequences in shuffled pages, with NaN past their ends. `heads` counts query heads and KV heads."""
    rng, page_size, ends = np.random.default_rng(0), 16, np.add(starts, width)
    table = rng.permutation(len(starts) * (ends.max() // page_size + 1)).reshape(len(starts), -1).astype(np.int32)
    pages = np.full((table.size, 2, heads[1], page_size, dim), np.nan, jnp.dtype(dtype))
    for page_ids, end in zip(table, ends, strict=True):
        columns, offsets = np.divmod(np.arange(end), page_size)
        pages[page_ids[columns], :, :, offsets] = rng.uniform(-1, 1, (end, 2, heads[1], dim))
    # Large queries make attention sharp, so a key that is wrongly seen or hidden changes the result.
    queries = 4 * _normal(rng, dtype, len(starts), width, heads[0], dim)
    lengths = np.array(starts, np.int32), np.full(len(starts), width, np.int32)
    return jax.jit(functools.partial(attend, scale=dim**-0.5, **options))(queries, pages, table, *lengths)


def argmax_case(
    choose: Callable[..., Any], dtype: str, *, rows: int = 5, hidden: int = 256, vocab_size: int = 1000, **options: Any
) -> tuple[jax.Array, jax.Array]:
    """Chooses tokens for a mix of greedy and sampled rows."""
    rng = np.random.default_rng(0)
    x, weight = _normal(rng, dtype, rows, hidden, scale=hidden**-0.5), _normal(rng, dtype, vocab_size, hidden)
    temperatures, keys = np.resize(np.array([0, 0.7], np.float32), rows), rng.integers(0, 2**32, (rows, 2), np.uint32)
    return jax.jit(functools.partial(choose, vocab_size=vocab_size, **options))(x, weight, temperatures, keys)


def expert_case(
    multiply: Callable[..., Any], dtype: str, *, rows: int = 40, stack: tuple[int, int, int] = (4, 100, 256)
) -> jax.Array:
    """Multiplies rows by a stack [experts, outputs, inputs]. Some rows have no expert."""
    rng, (count, outputs, inputs) = np.random.default_rng(0), stack
    x, weights = _normal(rng, dtype, rows, inputs, scale=inputs**-0.5), _normal(rng, dtype, *stack)
    return jax.jit(functools.partial(multiply, outputs=outputs))(x, weights, rng.integers(-1, count, rows, np.int32))


CASES: dict[str, Case] = {"paged_attention": attention_case, "local_argmax": argmax_case, "expert_matmul": expert_case}


def _normal(rng: np.random.Generator, dtype: str, *shape: int, scale: float = 1) -> np.ndarray:
    return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))
