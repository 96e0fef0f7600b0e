"""The LM head fused with its argmax.

A program multiplies a tile of rows by a tile of the vocabulary and stores one winner per row. XLA then picks among
the tiles' winners. No logit reaches memory.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxspec.numerics import noise
from jaxspec.numerics.quantization import Weight, parts
from jaxspec.pallas_kernels.backend import Ref, launch
from jaxspec.pallas_kernels.product import Tiling, choose_tiling, multiply_tile


@functools.partial(jax.jit, static_argnames=("vocab_size", "soft_cap", "interpret"))
def local_argmax(
    x: jax.Array,
    weight: Weight,
    temperatures: jax.Array,
    keys: jax.Array,
    *,
    vocab_size: int,
    soft_cap: float | None = None,
    token_ids: jax.Array | None = None,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """See `jaxspec.ops.argmax.local_argmax`."""
    rows, hidden = x.shape
    outputs = vocab_size if token_ids is None else len(token_ids)
    tiling = choose_tiling(rows, hidden, x.dtype)
    grid = (pl.cdiv(rows, tiling.rows), pl.cdiv(outputs, tiling.outputs))
    ids, scores = launch(
        functools.partial(_best_of_tile, tiling=tiling, outputs=outputs, vocab_size=vocab_size, soft_cap=soft_cap),
        name="local_argmax",
        grid=grid,
        results=[jax.ShapeDtypeStruct((grid[1], grid[0] * tiling.rows), kind) for kind in (jnp.int32, jnp.float32)],
        warps=4,
        stages=tiling.stages,
        interpret=interpret,
    )(x, *parts(weight), temperatures, keys, token_ids)
    winners, best = _best(ids[:, :rows], scores[:, :rows], axis=0)
    return jnp.where(best > -jnp.inf, winners, 0), best


def _best_of_tile(
    x_ref: Ref,
    weight_ref: Ref,
    scales_ref: Ref | None,
    temperatures_ref: Ref,
    keys_ref: Ref,
    token_ids_ref: Ref | None,
    ids_ref: Ref,
    scores_ref: Ref,
    *,
    tiling: Tiling,
    outputs: int,
    vocab_size: int,
    soft_cap: float | None,
) -> None:
    first_row, tile = pl.program_id(0) * tiling.rows, pl.program_id(1)
    # A ragged tile repeats the last row or output. A repeat changes no winner, so it needs no mask.
    rows = jnp.minimum(first_row + jnp.arange(tiling.rows), x_ref.shape[0] - 1)
    columns = jnp.minimum(tile * tiling.outputs + jnp.arange(tiling.outputs), outputs - 1)
    logits = multiply_tile(x_ref, rows, weight_ref, columns, tiling)
    if scales_ref is not None:
        logits *= scales_ref[columns][None]
    if soft_cap:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    ids = (columns if token_ids_ref is None else token_ids_ref[columns])[None]
    gumbel = noise.gumbel(keys_ref[rows, 0][:, None], keys_ref[rows, 1][:, None], ids)
    scores = jnp.where(ids < vocab_size, logits + temperatures_ref[rows][:, None] * gumbel, -jnp.inf)
    mine = (tile, pl.ds(first_row, tiling.rows))
    ids_ref[mine], scores_ref[mine] = _best(ids, scores, axis=1)


def _best(ids: jax.Array, scores: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """The lowest id with the highest score, and that score. NaN is tracked apart, as a GPU's max may drop it."""
    best = scores.max(axis)
    # A compiler may compute the scores twice and round them differently, so that none equals their maximum.
    is_first = lax.broadcasted_iota(jnp.int32, scores.shape, axis) == jnp.expand_dims(scores.argmax(axis), axis)
    winner = jnp.where(is_first | (scores == jnp.expand_dims(best, axis)), ids, jnp.iinfo(jnp.int32).max).min(axis)
    return winner, jnp.where(jnp.isnan(scores).astype(jnp.int32).max(axis) > 0, jnp.nan, best)
