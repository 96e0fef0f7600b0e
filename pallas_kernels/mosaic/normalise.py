"""RMSNorm with one program for each row. XLA takes two launches for a single row, and its sums follow the row count."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.pallas_kernels.mosaic.backend import WGMMA_DTYPES, Ref, launch

THREADS = 128
LONGEST_ROW = 8192  # A longer row and its gain would spill registers.


def serves(x: jax.Array, epsilon: float, gain: jax.Array | None = None) -> bool:
    return x.dtype in WGMMA_DTYPES and x.shape[-1] in range(THREADS, LONGEST_ROW + 1, THREADS)


@functools.partial(jax.jit, static_argnames=("epsilon", "interpret"))
def normalise(x: jax.Array, epsilon: float, gain: jax.Array | None = None, *, interpret: bool = False) -> jax.Array:
    """See `jaxspec.ops.rows.normalise`."""
    rows, size = math.prod(x.shape[:-1]), x.shape[-1]

    def kernel(x_ref: Ref, gain_ref: Ref | None, output_ref: Ref) -> None:
        row = x_ref[lax.axis_index("row")].astype(jnp.float32)
        row *= lax.rsqrt((row * row).sum() / size + epsilon)
        output_ref[lax.axis_index("row")] = (row if gain_ref is None else row * gain_ref[...]).astype(x.dtype)

    result = jax.ShapeDtypeStruct((rows, size), x.dtype)
    run = launch(kernel, name="normalise", grid={"row": rows}, results=[result], interpret=interpret)
    return run(x.reshape(rows, size), gain)[0].reshape(x.shape)
