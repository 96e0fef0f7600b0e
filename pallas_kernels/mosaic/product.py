"""Computes one tile of a matmul, for the local argmax and expert matmul kernels.

The tile is transposed, as [outputs, rows]. Hopper's matmul instruction needs 64 rows on its left but only 8 on its
right, so the weights go on the left, and the few rows of a decoding step are barely padded.

The instruction reads 16-bit weights straight from where they arrive in shared memory. Int8 weights, and those whose
shape does not suit the instruction's layout, pass through registers into a staging buffer first.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxspec.numerics.quantization import Weight, values_and_scales
from jaxspec.pallas_kernels.mosaic.backend import WGMMA_DTYPES, Ref

# The instruction reads an operand in pieces of this shape.
PIECE_ROWS, PIECE_INPUTS = 8, 64
COPY_ALIGNMENT = 16  # An asynchronous copy needs each row of its source to start at a multiple of this many bytes.


class Tiling(NamedTuple):
    rows: int
    outputs: int = 128
    inputs: int = 64
    stages: int = 4  # This many blocks of inputs are in shared memory or on their way there.


def can_multiply(x: jax.Array, weight: Weight) -> bool:
    values, _ = values_and_scales(weight)
    is_aligned = values.shape[-1] * values.dtype.itemsize % COPY_ALIGNMENT == 0
    return x.dtype in WGMMA_DTYPES and values.dtype in (x.dtype, jnp.int8) and is_aligned


def pad_to_pieces(x: jax.Array) -> jax.Array:
    """Pads activations [rows, inputs] with zeros, as `multiply_tile` needs them."""
    return jnp.pad(x, ((0, -len(x) % PIECE_ROWS), (0, -x.shape[1] % PIECE_INPUTS)))


def multiply_tile(
    x_ref: Ref, row_tile: jax.Array, weight_ref: Ref, output_tile: jax.Array, tiling: Tiling
) -> jax.Array:
    """Returns float32 [tiling.outputs, tiling.rows]. Anything past an array's edge counts as zero."""
    outputs, inputs = weight_ref.shape
    has_whole_pieces = outputs % PIECE_ROWS == 0 and inputs % PIECE_INPUTS == 0
    row_by_row = (plgpu.TilingTransform((1, math.gcd(inputs, PIECE_INPUTS))),)
    # A block's product still runs during the next step, so its buffers are refilled one step late.
    weight_blocks = plgpu.BlockSpec(
        (tiling.outputs, tiling.inputs),
        lambda block: (output_tile, block),
        transforms=() if has_whole_pieces else row_by_row,
        delay_release=1,
    )
    x_blocks = plgpu.BlockSpec((tiling.rows, tiling.inputs), lambda block: (row_tile, block), delay_release=1)

    def accumulate(sums_ref: Ref, staging_ref: Ref | None) -> jax.Array:
        def add_block(_: Any, weight_block: Ref, x_block: Ref) -> None:
            if staging_ref is not None:
                weights = plgpu.load(weight_block, layout=plgpu.Layout.WGMMA, optimized=has_whole_pieces)  # type: ignore[call-arg]
                plgpu.wgmma_wait(0)  # The previous block's product reads the staging buffer.
                staging_ref[...] = weights.astype(x_ref.dtype)
                plgpu.commit_smem()
            plgpu.wgmma(sums_ref, weight_block if staging_ref is None else staging_ref, x_block.transpose((1, 0)))
            plgpu.wgmma_wait(1)

        grid, blocks = (pl.cdiv(inputs, tiling.inputs),), [weight_blocks, x_blocks]
        pipeline = plgpu.emit_pipeline(add_block, grid=grid, in_specs=blocks, max_concurrent_steps=tiling.stages)
        pipeline(weight_ref, x_ref)
        return sums_ref[...]

    def multiply(staging_ref: Ref | None = None) -> jax.Array:
        sums = plgpu.ACC((tiling.outputs, tiling.rows), jnp.float32)
        return pl.run_scoped(lambda sums_ref: accumulate(sums_ref, staging_ref), sums)

    if has_whole_pieces and weight_ref.dtype == x_ref.dtype:
        return multiply()
    return pl.run_scoped(multiply, plgpu.SMEM((tiling.outputs, tiling.inputs), x_ref.dtype))
