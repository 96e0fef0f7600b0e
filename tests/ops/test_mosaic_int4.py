"""Compares the Mosaic GPU kernel for 4-bit weights with float64 NumPy, through the calls that the layers make."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxspec.ops import pallas_backends
from jaxspec.ops.kernels import pallas_kernels
from tests.conftest import cases
from tests.ops.test_grouped_weights import random_mxfp4, random_weight
from tests.ops.test_kernels import ON_GPU, rounded

pytestmark = pytest.mark.skipif("mosaic" not in pallas_backends.installed(), reason="this JAX is too old for Mosaic")

# Each case has a dtype, rows, outputs, groups, a group's size and bits, and says whether the kernel serves it.
CASES = {
    "two blocks for each split": ("bfloat16", 5, 64, 20, 64, 4, True),
    "groups of 128 in activation order": ("float16", 70, 128, 2, 128, 4, True),
    "one group": ("bfloat16", 1, 64, 1, 384, 4, True),
    "groups of 32": ("bfloat16", 3, 64, 8, 32, 4, True),
    "MXFP4 in blocks of 64 inputs": ("bfloat16", 5, 64, 18, 32, "MXFP4", True),
    "MXFP4 in blocks of 128 inputs": ("float16", 3, 64, 4, 32, "MXFP4", True),
    "integers in blocks of 64 inputs": ("bfloat16", 3, 64, 3, 64, 4, True),
    "groups of 16": ("bfloat16", 3, 64, 8, 16, 4, False),
    "8 bits": ("bfloat16", 3, 64, 2, 64, 8, False),
    "a ragged matrix": ("bfloat16", 3, 72, 3, 64, 4, False),
}

FURTHER = "one group", "MXFP4 in blocks of 128 inputs", "integers in blocks of 64 inputs"


@pytest.mark.parametrize("name", cases(CASES, [name for name in CASES if name not in FURTHER]))
def test_dense_and_expert_products_match_numpy(name):
    (dtype, rows, outputs, groups, group, bits, is_served), rng = CASES[name], np.random.default_rng(0)
    shape, inputs = (2, outputs, groups), groups * group
    stack, values = random_mxfp4(rng, shape) if bits == "MXFP4" else random_weight(rng, shape, group, bits)
    x, experts = rounded(rng.normal(size=(rows, inputs)), dtype), (np.arange(rows, dtype=np.int32) + 2) % 3 - 1
    seen, wanted, kernels = x.astype(float), outputs - 3, pallas_kernels(interpret=not ON_GPU)
    if "order" in name:
        stack = dataclasses.replace(stack, order=rng.permutation(inputs).astype(np.int32))
        seen = seen[:, stack.order]
    values = rounded(values[:, :wanted], dtype).astype(float)  # The GPU multiplies in the activations' dtype.

    dense = jax.jit(lambda x, stack: kernels.matmul(x, stack.map_rows(lambda part: part[1]), wanted))
    np.testing.assert_allclose(dense(x, stack), seen @ values[1].T, atol=1e-3)
    by_expert = jax.jit(lambda x, stack: kernels.expert_matmul(x, stack, jax.numpy.asarray(experts), wanted))
    expected = np.einsum("ri,roi->ro", seen, values[experts]) * (experts[:, None] >= 0)
    np.testing.assert_allclose(by_expert(x, stack), expected, atol=1e-3)
    assert ["int4_matmul" in str(one.trace(x, stack).jaxpr) for one in (dense, by_expert)] == [is_served] * 2
