"""The LM head fused with its argmax.

A program multiplies a tile of rows by a tile of the vocabulary and stores each row's best token. XLA then picks the
best over the tiles. The logits are never written to memory.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxspec.numerics import noise
from jaxspec.numerics.quantization import Weight, values_and_scales
from jaxspec.pallas_kernels.triton.backend import Ref, launch
from jaxspec.pallas_kernels.triton.product import Tiling, choose_tiling, multiply_tile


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
        functools.partial(_argmax_kernel, tiling=tiling, outputs=outputs, vocab_size=vocab_size, soft_cap=soft_cap),
        name="local_argmax",
        grid=grid,
        results=[jax.ShapeDtypeStruct((grid[1], grid[0] * tiling.rows), kind) for kind in (jnp.int32, jnp.float32)],
        warps=4,
        stages=tiling.stages,
        interpret=interpret,
    )(x, *values_and_scales(weight), temperatures, keys, token_ids)
    winners, best = _best(ids[:, :rows], scores[:, :rows], axis=0)
    return jnp.where(best > -jnp.inf, winners, 0), best


def _argmax_kernel(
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
    # A partial tile repeats the last row or output. A repeat cannot change the argmax, so it needs no mask.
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
    out_index = (tile, pl.ds(first_row, tiling.rows))
    ids_ref[out_index], scores_ref[out_index] = _best(ids, scores, axis=1)


def _best(ids: jax.Array, scores: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Returns the lowest id with the highest score, and that score. A GPU's max may drop NaN, so it is checked too."""
    best = scores.max(axis)
    # A compiler may compute the scores twice and round them differently, so that none equals `best`.
    # The argmax therefore always counts as a candidate.
    is_argmax = lax.broadcasted_iota(jnp.int32, scores.shape, axis) == jnp.expand_dims(scores.argmax(axis), axis)
    winner = jnp.where(is_argmax | (scores == jnp.expand_dims(best, axis)), ids, jnp.iinfo(jnp.int32).max).min(axis)
    return winner, jnp.where(jnp.isnan(scores).astype(jnp.int32).max(axis) > 0, jnp.nan, best)
