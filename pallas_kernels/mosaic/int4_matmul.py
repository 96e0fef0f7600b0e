"""Multiplies rows by 4-bit matrices, which are widened in registers. XLA would write each widened matrix to memory.

As in the expert matmul, a program multiplies a tile of rows that share a matrix by a tile of that matrix's outputs. A
dense layer is a stack of one. Where that gives too few programs to fill the GPU, the inputs are split between them too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxspec.numerics.expert_tiles import ExpertTiles
from jaxspec.numerics.groups import Grouped, fp4_values, powers_of_two
from jaxspec.pallas_kernels.mosaic.backend import WGMMA_DTYPES, WGMMA_ROWS, Ref, launch
from jaxspec.pallas_kernels.mosaic.expert_matmul import choose_tiling

# A block of weights has these outputs and inputs. It has the fewest where the most do not divide a row, as in gpt-oss.
OUTPUTS, FEWEST_INPUTS, MOST_INPUTS = WGMMA_ROWS, 64, 128
INPUTS_IN_FLIGHT = 512  # The blocks that are in shared memory or on their way there hold this many inputs.
GROUP_MULTIPLE = 32  # The kernel serves group sizes that are multiples of this.
ENOUGH_PROGRAMS, MOST_SPLITS = 512, 8  # An H100 has 132 SMs, and each runs several programs at once.


def serves(x: jax.Array, stack: Grouped, experts: jax.Array, outputs: int) -> bool:
    has_whole_blocks = stack.shape[1] % OUTPUTS == stack.shape[2] % FEWEST_INPUTS == stack.group % GROUP_MULTIPLE == 0
    return x.dtype in WGMMA_DTYPES and stack.bits == 4 and has_whole_blocks


@functools.partial(jax.jit, static_argnames=("outputs", "interpret"))
def int4_matmul(
    x: jax.Array, stack: Grouped, experts: jax.Array, outputs: int, *, interpret: bool = False
) -> jax.Array:
    """See `jaxspec.ops.matmul.expert_matmul`."""
    (count, _, inputs), output_tiles = stack.shape, pl.cdiv(outputs, OUTPUTS)
    rows = choose_tiling(pl.cdiv(len(x), count) if count > 1 else pl.cdiv(len(x), 2)).rows
    tiles, width = ExpertTiles.plan(experts, count, rows), math.gcd(inputs, MOST_INPUTS)
    most = min(pl.cdiv(ENOUGH_PROGRAMS, len(tiles.rows) * output_tiles), MOST_SPLITS)
    splits = max(one for one in range(1, most + 1) if inputs // width % one == 0)
    # A byte holds two neighbouring inputs. So in each block, x has the inputs of the low nibbles and then the others.
    x = (x if stack.order is None else x[:, stack.order])[tiles.rows.ravel()]
    x = x.reshape(len(x), -1, width // 2, 2).swapaxes(2, 3).reshape(x.shape)
    (products,) = launch(
        functools.partial(_int4_matmul_kernel, rows=rows, blocks=inputs // width // splits, group=stack.group),
        name="int4_matmul",
        grid={"row_tile": len(tiles.rows), "output_tile": output_tiles, "split": splits},
        results=[jax.ShapeDtypeStruct((splits, len(tiles.rows), output_tiles * OUTPUTS, rows), jnp.float32)],
        scratch=[plgpu.SMEM((OUTPUTS, width), x.dtype)],
        interpret=interpret,
    )(x, stack.codes, stack.scales, stack.zeros, tiles.experts, tiles.used[None])
    return tiles.ungroup(products.sum(axis=0).swapaxes(1, 2))[:, :outputs]


def _int4_matmul_kernel(
    x_ref: Ref,  # [tiles * rows, inputs]
    codes_ref: Ref,  # [matrices, outputs, inputs / 2]
    scales_ref: Ref,  # [matrices, outputs, groups]
    zeros_ref: Ref | None,  # MXFP4 has none.
    experts_ref: Ref,
    used_ref: Ref,
    products_ref: Ref,
    staging_ref: Ref,
    *,
    rows: int,
    blocks: int,
    group: int,
) -> None:
    row_tile, output_tile, split = map(lax.axis_index, ("row_tile", "output_tile", "split"))
    own_outputs, first, width = pl.ds(output_tile * OUTPUTS, OUTPUTS), split * blocks, staging_ref.shape[1]
    run_inputs = math.gcd(group, width)  # A block is widened in runs of inputs that lie within one group.
    code_blocks = plgpu.BlockSpec((OUTPUTS, width // 2), lambda block: (output_tile, first + block))
    # A block's product still runs during the next step, so its activations are refilled one step late.
    x_blocks = plgpu.BlockSpec((rows, width), lambda block: (row_tile, first + block), delay_release=1)

    def load_column(ref: Ref, column: jax.Array, to_float: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Returns one group's value for each output, repeated for each byte of a run."""
        own = ref.at[experts_ref[row_tile], own_outputs, column]
        values = plgpu.load(own, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)  # type: ignore[call-arg]
        return lax.broadcast_in_dim(to_float(values), (OUTPUTS, run_inputs // 2), (0,))

    def widen_run(halves: list[jax.Array], column: jax.Array) -> list[jax.Array]:
        """Returns the float32 weights of a run's low nibbles, and those of its high ones."""
        if zeros_ref is None:
            scales = load_column(scales_ref, column, powers_of_two)
            return [fp4_values(nibbles) * scales for nibbles in halves]
        scales, zeros = (load_column(ref, column, _as_float) for ref in (scales_ref, zeros_ref))
        return [(_as_float(nibbles) - zeros) * scales for nibbles in halves]

    def widen(code_block: Ref, block: jax.Array) -> jax.Array:
        codes = plgpu.load(code_block, layout=plgpu.Layout.WGMMA).astype(jnp.int32)  # type: ignore[call-arg]
        low: list[jax.Array] = []
        high: list[jax.Array] = []
        for start in range(0, width, run_inputs):
            column, run = lax.div(block * width + start, group), codes[:, start // 2 : (start + run_inputs) // 2]
            for weights, half in zip((low, high), widen_run([run & 15, run >> 4], column), strict=True):
                weights.append(half.astype(x_ref.dtype))
        return jnp.concatenate(low + high, axis=1)

    def accumulate(sums_ref: Ref) -> jax.Array:
        def add_block(step: Any, code_block: Ref, x_block: Ref) -> None:
            weights = widen(code_block, first + step[0])
            plgpu.wgmma_wait(0)  # The previous block's product reads the staging buffer.
            staging_ref[...] = weights
            plgpu.commit_smem()
            plgpu.wgmma(sums_ref, staging_ref, x_block.transpose((1, 0)))

        specs, stages = [code_blocks, x_blocks], INPUTS_IN_FLIGHT // width
        pipeline = plgpu.emit_pipeline(add_block, grid=(blocks,), in_specs=specs, max_concurrent_steps=stages)
        pipeline(codes_ref.at[experts_ref[row_tile]], x_ref)
        return sums_ref[...]

    @pl.when(row_tile < used_ref[0])
    def _() -> None:
        products_ref[split, row_tile, own_outputs] = pl.run_scoped(accumulate, plgpu.ACC((OUTPUTS, rows), jnp.float32))


def _as_float(values: jax.Array) -> jax.Array:
    return values.astype(jnp.float32)
