"""Compares the CPU and GPU implementations of min-p, top-k and top-p with a sort in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.distributed.sharding import UNSHARDED
from jaxspec.ops.kernels import XLA, pallas_kernels
from jaxspec.ops.top_k import top_k_without_sort
from jaxspec.sampling.filters import apply_filters
from jaxspec.sampling.sequences import Sequences

pytestmark = pytest.mark.optimised_code  # The optimiser decides how a logit is rounded.
VOCAB = 3001
SMALL_TOP_K = [
    (20, 0.95, 0),
    (1, 1, 0),
    (64, 0.5, 0),
    (64, 1, 0),
    (7, 0.9, 0.2),
    (0, 1, 0.05),
    (0, 1, 0),
    (5, 1e-30, 0),
]
SEARCHED = [(65, 1, 0), (65, 0.9, 0), (0, 0.9, 0), (0, 0.3, 0.01), (500, 0.99, 0), (VOCAB + 9, 0.8, 0), (10**6, 1, 0)]
METHODS = pytest.mark.parametrize("kernels", [XLA, pallas_kernels(interpret=True)], ids=["cpu", "gpu"])
MODES = pytest.mark.parametrize("filters", [SMALL_TOP_K, SMALL_TOP_K + SEARCHED], ids=["small top-k", "any"])


def kept_by_sorting(logits, top_k, top_p, min_p):
    probs = np.exp((logits.astype(float) - logits.max()) / 0.7)
    probs[probs < min_p] = 0
    probs[logits < np.sort(logits)[::-1][min(top_k or VOCAB, VOCAB) - 1]] = 0
    ranked = np.sort(probs)[::-1]
    least = ranked[np.searchsorted(np.cumsum(ranked), top_p * probs.sum())] if top_p < 1 else 0
    return (probs > 0) & (probs >= least)


@functools.cache
def filter_with(kernels, small_top_k_only):
    return jax.jit(
        functools.partial(apply_filters, shards=UNSHARDED, kernels=kernels, small_top_k_only=small_top_k_only)
    )


def filtered(logits, filters, kernels):
    """Returns logits [width, vocab] as filtered by each (top_k, top_p, min_p), with one batch row for each."""
    top_k, top_p, min_p = zip(*filters, strict=True)
    options = {"top_k": jnp.int32(top_k), "top_p": jnp.float32(top_p), "min_p": jnp.float32(min_p)}
    rows = Sequences.empty(len(filters), 4, VOCAB)._replace(
        options=options | {"temperature": jnp.full(len(filters), 0.7)}
    )
    return np.asarray(filter_with(kernels, filters == SMALL_TOP_K)(np.tile(logits, (len(filters), 1, 1)), rows))


@METHODS
@MODES
def test_each_filter_keeps_the_tokens_that_a_sort_would(kernels, filters):
    logits = 2 * np.random.default_rng(0).standard_normal((5, VOCAB), np.float32)
    logits[1] = logits[1].round()  # This row has ties at every cut-off.
    logits[2, :300] = 9 - np.arange(300).clip(0, 3)  # More tokens tie at the k-th place than any small top-k holds.
    logits[3, 5:] = -np.inf  # Fewer tokens are left than top-k asks for.
    logits[4] -= 1000
    for one, actual in zip(filters, filtered(logits, filters, kernels), strict=True):
        expected = [np.where(kept_by_sorting(row, *one), row, -np.inf) for row in logits]
        np.testing.assert_array_equal(actual, expected, err_msg=str(one))


@METHODS
@MODES
def test_every_filter_preserves_nans_and_banned_tokens(kernels, filters):
    logits = np.random.default_rng(0).standard_normal((5, VOCAB), np.float32)
    logits[0, 77], logits[1] = np.nan, -np.inf
    actual = filtered(logits, filters, kernels)
    assert np.isnan(actual[:, 0, 77]).all()
    assert (actual[:, 1] == -np.inf).all()


@pytest.mark.parametrize(("size", "k"), [(6, 6), (270, 32), (1025, 64), (20001, 1), (20001, 64), (3000, 65)])
def test_top_k_without_a_sort_equals_a_stable_sort(size, k):
    x = np.random.default_rng(0).standard_normal((5, size), np.float32)
    x[1], x[2, 3:], x[3], x[4] = x[1].round(), -np.inf, np.arange(size), 1
    values, indices = jax.jit(top_k_without_sort, static_argnums=1)(x, k)
    np.testing.assert_array_equal(indices, np.argsort(-x, axis=1, kind="stable")[:, :k])
    np.testing.assert_array_equal(values, -np.sort(-x, axis=1)[:, :k])
