"""Projections."""

from collections.abc import Sequence

import jax
from flax import nnx

from jaxspec.distributed.sharding import UNSHARDED, Segment
from jaxspec.layers.weights import Compute, Matrix, abstract_weight


class Linear(nnx.Module):
    """Outputs that are given as runs are split between the shards, and so are inputs, whose products are then summed.

    With plain sizes, every shard holds the whole matrix.
    """

    def __init__(
        self, inputs: int | Sequence[Segment], outputs: int | Sequence[Segment], compute: Compute, *, bias: bool = False
    ):
        shards, self.kernels = compute.shards, compute.kernels
        input_runs, output_runs = (() if isinstance(side, int) else side for side in (inputs, outputs))
        self.outputs = outputs if isinstance(outputs, int) else sum(run.each * run.size for run in outputs)
        self.summed_over = shards if input_runs else UNSHARDED
        split = shards.split(1, *input_runs) or shards.split(0, *output_runs)
        self.weight = Matrix(abstract_weight(_length(outputs), _length(inputs)), split=split)
        self.bias = nnx.Param(abstract_weight(_length(outputs)), split=shards.split(0, *output_runs)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        rows = x.reshape(-1, x.shape[-1])
        y = self.summed_over.sum(self.kernels.matmul(rows, self.weight.get_value(), self.outputs))
        if self.bias is not None:
            y += self.bias[...]
        return y.reshape(*x.shape[:-1], self.outputs).astype(x.dtype)


def _length(side: int | Sequence[Segment]) -> int:
    return side if isinstance(side, int) else sum(run.units * run.size for run in side)
