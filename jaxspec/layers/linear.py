"""The linear layer, with tensor parallelism."""

from collections.abc import Sequence

import jax
from flax import nnx

from jaxspec.distributed.sharding import UNSHARDED, Segment
from jaxspec.errors import OptionError
from jaxspec.layers.weights import Compute, Matrix, abstract_weight
from jaxspec.numerics.groups import Grouped
from jaxspec.ops.matmul import split_matmul

FEW_ROWS = 64


class Linear(nnx.Module):
    """A linear layer that is sharded along whichever of its sides is given as segments, as by `jaxspec.nn.sharded`.

    Output segments make it column-parallel. Input segments make it row-parallel, with an all-reduce of the results.
    With two plain sizes, it is replicated. Its weight is stored as [outputs, inputs], and may be quantised as it loads.
    With `is_sensitive`, as for a router, it keeps 8 bits in a 4-bit model.
    """

    def __init__(
        self,
        inputs: int | Sequence[Segment],
        outputs: int | Sequence[Segment],
        compute: Compute,
        *,
        bias: bool = False,
        is_sensitive: bool = False,
    ):
        if not isinstance(inputs, int) and not isinstance(outputs, int):
            raise OptionError("A Linear can be sharded along its inputs or its outputs, but not both.")
        shards, self.kernels = compute.shards, compute.kernels
        input_segments, output_segments = (() if isinstance(side, int) else side for side in (inputs, outputs))
        self.outputs = outputs if isinstance(outputs, int) else sum(segment.each * segment.size for segment in outputs)
        self.all_reduce_over = shards if input_segments else UNSHARDED
        split = shards.split(1, *input_segments) or shards.split(0, *output_segments)
        self.weight = Matrix(
            abstract_weight(_full_size(outputs), _full_size(inputs)), split=split, is_sensitive=is_sensitive
        )
        self.bias = (
            nnx.Param(abstract_weight(_full_size(outputs)), split=shards.split(0, *output_segments)) if bias else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        rows = x.reshape(-1, x.shape[-1])
        y = self.all_reduce_over.sum(self.kernels.matmul(rows, self.weight.get_value(), self.outputs))
        if self.bias is not None:
            y += self.bias[...]
        return y.reshape(*x.shape[:-1], self.outputs).astype(x.dtype)

    def terms(self, x: jax.Array) -> jax.Array:
        """Returns [terms, ..., outputs], whose sum is the result, for a kernel that adds them as it reads them.

        On a GPU, XLA splits the sum of a product with few rows in this way, but adds the terms in a launch of its own.
        """
        rows, count = x.reshape(-1, x.shape[-1]), self.kernels.projection_terms
        is_grouped = isinstance(self.weight.get_value(), Grouped)
        is_plain_product = self.bias is None and self.all_reduce_over is UNSHARDED and not is_grouped
        if count == 1 or len(rows) > FEW_ROWS or rows.shape[1] % count or not is_plain_product:
            return self(x)[None]
        return split_matmul(rows, self.weight.get_value(), count).reshape(count, *x.shape[:-1], self.outputs)


def _full_size(side: int | Sequence[Segment]) -> int:
    return side if isinstance(side, int) else sum(segment.units * segment.size for segment in side)
