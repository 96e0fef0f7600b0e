"""The LM head fused with its argmax.

A program multiplies a tile of the vocabulary by a tile of rows and stores each row's best token. XLA then picks the
best over the tiles. The logits are never written to memory.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxspec.numerics import noise
from jaxspec.numerics.quantization import Weight, values_and_scales
from jaxspec.pallas_kernels.mosaic.backend import Ref, launch
from jaxspec.pallas_kernels.mosaic.product import PIECE_ROWS, Tiling, can_multiply, multiply_tile, pad_to_pieces

NO_TOKEN = np.iinfo(np.int32).max
MAX_ROWS = 64  # With more rows in a tile, the sums and their noise do not fit in registers.


def serves(x: jax.Array, weight: Weight, *args: Any, **options: Any) -> bool:
    return can_multiply(x, weight)


def choose_tiling(rows: int) -> Tiling:
    """Divides the rows evenly among the fewest tiles, because each tile of rows reads all the weights."""
    return Tiling(PIECE_ROWS * pl.cdiv(rows, PIECE_ROWS * pl.cdiv(rows, MAX_ROWS)))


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
    rows, (values, scales) = len(x), values_and_scales(weight)
    tiling = choose_tiling(rows)
    output_tiles = pl.cdiv(vocab_size if token_ids is None else len(token_ids), tiling.outputs)
    row_tiles = pl.cdiv(rows, tiling.rows)
    padded_rows, padded_outputs = row_tiles * tiling.rows, output_tiles * tiling.outputs
    ids, scores = launch(
        functools.partial(_argmax_kernel, tiling=tiling, vocab_size=vocab_size, soft_cap=soft_cap),
        name="local_argmax",
        # The last axis varies fastest, so programs that read the same weights run together and share them in L2.
        grid={"output_tile": output_tiles, "row_tile": row_tiles},
        results=[jax.ShapeDtypeStruct((output_tiles, padded_rows), kind) for kind in (jnp.int32, jnp.float32)],
        scratch=[plgpu.SMEM((tiling.rows,), kind) for kind in (jnp.int32, jnp.float32)],
        interpret=interpret,
    )(
        pad_to_pieces(x),
        values,
        [_extend(vector, padded_rows) for vector in (temperatures, keys[:, 0], keys[:, 1])],
        None if scales is None else _extend(scales, padded_outputs),
        None if token_ids is None else _extend(token_ids, padded_outputs, NO_TOKEN),
    )
    lowest = np.int32(NO_TOKEN), np.float32(-np.inf)
    winners, best = lax.reduce((ids[:, :rows], scores[:, :rows]), lowest, _better, [0])
    return jnp.where(best > -jnp.inf, winners, 0), best


def _argmax_kernel(
    x_ref: Ref,
    weight_ref: Ref,
    sampling_refs: list[Ref],  # These hold each row's temperature, and the two words of its key.
    scales_ref: Ref | None,
    token_ids_ref: Ref | None,
    ids_ref: Ref,
    scores_ref: Ref,
    tile_ids_ref: Ref,
    tile_scores_ref: Ref,
    *,
    tiling: Tiling,
    vocab_size: int,
    soft_cap: float | None,
) -> None:
    output_tile, row_tile = lax.axis_index("output_tile"), lax.axis_index("row_tile")
    outputs, rows = pl.ds(output_tile * tiling.outputs, tiling.outputs), pl.ds(row_tile * tiling.rows, tiling.rows)
    logits = multiply_tile(x_ref, row_tile, weight_ref, output_tile, tiling)

    def load_along(axis: int, ref: Ref) -> jax.Array:
        """Loads this tile's part of a vector, and repeats it along the tile's other axis."""
        layout = plgpu.Layout.WGMMA.reduce(1 - axis)
        vector = plgpu.load(ref.at[(outputs, rows)[axis]], layout=layout, optimized=False)  # type: ignore[call-arg]
        return lax.broadcast_in_dim(vector, logits.shape, [axis])

    if scales_ref is not None:
        logits *= load_along(0, scales_ref)
    if soft_cap:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    if token_ids_ref is None:
        ids = outputs.start + plgpu.broadcasted_iota(jnp.int32, logits.shape, 0, layout=plgpu.Layout.WGMMA)
    else:
        ids = load_along(0, token_ids_ref)
    temperatures, key_low, key_high = (load_along(1, ref) for ref in sampling_refs)
    gumbel = noise.gumbel(key_low, key_high, ids, log1p=_log1p)
    scores = jnp.where(ids < vocab_size, logits + temperatures * gumbel, -jnp.inf)
    best = scores.max(axis=0)  # Mosaic GPU's max keeps a NaN.
    is_best = scores == lax.broadcast_in_dim(best, scores.shape, [1])
    tile_ids_ref[...], tile_scores_ref[...] = jnp.where(is_best, ids, NO_TOKEN).min(axis=0), best
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(tile_ids_ref, ids_ref.at[output_tile, rows])
    plgpu.copy_smem_to_gmem(tile_scores_ref, scores_ref.at[output_tile, rows])
    plgpu.wait_smem_to_gmem(0)


def _log1p(x: jax.Array) -> jax.Array:
    """Returns log(1 + x) for -1 < x < 0, which Mosaic GPU lacks. Near 0 it sums the series of 2 atanh(x / (2 + x))."""
    ratio = x / (2 + x)
    square = ratio * ratio
    return jnp.where(x > -0.25, ratio * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7)))), jnp.log(1 + x))


def _better(one: tuple[jax.Array, jax.Array], other: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Returns the (id, score) with the higher score. A NaN beats any score, and the lower id wins a tie."""
    (one_id, one_score), (other_id, other_score) = one, other
    wins = jnp.isnan(one_score) | (one_score > other_score) | ((one_score == other_score) & (one_id < other_id))
    return jnp.where(wins, one_id, other_id), jnp.where(wins, one_score, other_score)


def _extend(vector: jax.Array, length: int, fill: int = 0) -> jax.Array:
    """Pads a vector to at least this length."""
    return jnp.pad(vector, (0, max(length - len(vector), 0)), constant_values=fill)
