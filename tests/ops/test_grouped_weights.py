"""Compares the kernels for 4- and 8-bit groups, and the search for their scales, with float64 NumPy."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec.numerics.groups import Grouped, quantise_int4
from jaxspec.ops.kernels import XLA
from tests.ops.test_kernels import NATIVE, SEEDS, each

GROUPS, BITS = st.sampled_from([8, 16, 24, 32, 64, 128]), st.sampled_from([4, 8])
FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


def grouped(codes, scales, zeros, bits):
    """Returns the weight and its values, given a code for each input."""
    group = codes.shape[-1] // scales.shape[-1]
    values = (codes - zeros.repeat(group, -1)) * scales.astype(float).repeat(group, -1)
    packed = codes[..., ::2] + 16 * codes[..., 1::2] if bits == 4 else codes
    return Grouped(packed.astype("u1"), scales.astype("f4"), zeros.astype("u1"), bits), values


def random_weight(rng, shape, group, bits):
    scales = (rng.normal(size=shape) / 2**bits).astype("f2")
    codes = rng.integers(0, 2**bits, (*shape[:-1], shape[-1] * group))
    return grouped(codes, scales, rng.integers(0, 2**bits, shape), bits)


def random_mxfp4(rng, shape):
    """Returns a weight and its values, given the shape of its scales."""
    codes, exponents = rng.integers(0, 16, (*shape[:-1], 32 * shape[-1])), rng.integers(120, 126, shape)
    values = FP4[codes] * 2.0 ** (exponents.repeat(32, -1) - 127)
    return Grouped((codes[..., ::2] + 16 * codes[..., 1::2]).astype("u1"), exponents.astype("u1"), None), values


def pack(kernels, weight, terms=1):
    return jax.device_put(kernels.pack_groups(weight, terms))


def off_the_grid(rng, rows, inputs, group):
    """Returns activations, and their values once they are rounded to int8 in groups. None lies near a tie."""
    group = np.gcd(group, 64)
    levels = rng.integers(-126, 127, (rows, inputs // group, group))
    errors = rng.uniform(-0.45, 0.45, levels.shape)
    largest = rng.integers(0, group)
    levels[..., largest], errors[..., largest] = rng.choice([-127, 127], levels.shape[:2]), 0
    steps = rng.uniform(0.001, 0.02, (rows, inputs // group, 1)) * (rng.random((rows, 1, 1)) < 0.8)
    return ((levels + errors) * steps).reshape(rows, -1).astype("f4"), (levels * steps).reshape(rows, -1)


@each(XLA, *NATIVE)
@settings(max_examples=12)
@given(SEEDS, st.integers(1, 60), st.integers(1, 200), st.integers(1, 4), GROUPS, BITS)
def test_each_operation_matches_numpy(kernels, seed, rows, outputs, groups, group, bits):
    rng = np.random.default_rng(seed)
    assert_operations_match(kernels, rng, rows, *random_weight(rng, (3, outputs, groups), group, bits))


@each(XLA, *NATIVE)
def test_each_operation_matches_numpy_in_mxfp4(kernels):
    rng = np.random.default_rng(0)
    assert_operations_match(kernels, rng, 53, *random_mxfp4(rng, (3, 75, 3)))


def assert_operations_match(kernels, rng, rows, stack, values):
    _, outputs, inputs = values.shape
    x, rounded = off_the_grid(rng, rows, inputs, stack.group)
    seen, experts = rounded if kernels.are_native else x, rng.integers(-1, 3, rows, np.int32)
    ids, greedy = rng.integers(0, outputs, (2, 3), np.int32), (np.zeros(rows, "f4"), np.zeros((rows, 2), "u4"))

    @jax.jit
    def run(x, one, stack, experts):
        chosen = kernels.local_argmax(x, one, *greedy, vocab_size=outputs)
        by_expert = kernels.expert_matmul(x, stack, experts, outputs)
        return kernels.matmul(x, one, outputs), kernels.take_rows(one, ids), by_expert, chosen

    one = pack(kernels, stack.map_rows(lambda part: part[1]))
    products, vectors, by_expert, (winners, best) = run(x, one, pack(kernels, stack), experts)
    np.testing.assert_allclose(products, seen @ values[1].T, atol=1e-4)
    np.testing.assert_array_equal(vectors, values[1][ids])
    expected = np.einsum("ri,roi->ro", seen, values[experts]) * (experts[:, None] >= 0)
    np.testing.assert_allclose(by_expert, expected, atol=1e-4)
    np.testing.assert_array_equal(winners, np.argmax(products, 1))
    np.testing.assert_allclose(best, np.max(products, 1), atol=1e-5)


@each(*NATIVE)
@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_do_not_overflow(kernels, bits):
    top = 2**bits - 1
    codes, zeros = np.repeat([[0], [0], [top], [top]], 64, 1), np.array([[0], [top], [0], [top]])
    weight, values = grouped(codes, np.ones((4, 1)), zeros, bits)
    x = np.repeat(np.float32([[127], [-127]]), 64, 1)
    np.testing.assert_array_equal(kernels.matmul(x, pack(kernels, weight), 4), x @ values.T)


@each(*NATIVE)
def test_the_largest_sums_of_each_fp4_code_do_not_overflow(kernels):
    weight = Grouped(np.repeat(17 * np.arange(16, dtype="u1")[:, None], 16, 1), np.full((16, 1), 127, "u1"), None)
    x = np.repeat(np.float32([[127], [-127]]), 32, 1)
    np.testing.assert_array_equal(kernels.matmul(x, pack(kernels, weight), 16), np.outer(x.sum(1), FP4))


@each(*NATIVE)
@pytest.mark.parametrize("terms", [1, 3])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_row_does_not_depend_on_the_other_rows(kernels, bits, terms):
    rng = np.random.default_rng(0)
    x, packed = rng.normal(size=(53, 192)).astype("f4"), pack(kernels, random_weight(rng, (333, 3), 64, bits)[0], terms)
    together = kernels.matmul(x, packed, 333)
    for rows in range(1, 26):
        padded = np.where(np.arange(53)[:, None] < rows, x, 0)  # The kernel leaves out rows of zeros.
        np.testing.assert_array_equal(kernels.matmul(padded, packed, 333)[:rows], together[:rows])


@each(*NATIVE)
def test_each_further_term_makes_the_product_more_exact(kernels):
    rng = np.random.default_rng(0)
    x, (weight, values) = rng.normal(size=(20, 256)).astype("f4"), random_weight(rng, (50, 4), 64, 4)
    one, two, three = (
        np.std(kernels.matmul(x, pack(kernels, weight, terms), 50) - x @ values.T) for terms in (1, 2, 3)
    )
    assert 3000 * three < 100 * two < one < 0.01 * np.std(x @ values.T)


@each(XLA, *NATIVE)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_own_row_or_output(kernels, value):
    x, matrix = np.ones((3, 64), "f4"), np.ones((5, 64), "f4")
    x[1, 7] = matrix[2, 9] = value
    products = kernels.matmul(x, pack(kernels, quantise_int4(matrix, 64, kernels.search_groups)), 5)
    np.testing.assert_array_equal(np.isfinite(products), np.outer([1, 0, 1], [1, 1, 0, 1, 1]))


@each(XLA, *NATIVE)
def test_an_order_gives_each_code_its_input(kernels):
    rng = np.random.default_rng(0)
    (weight, in_order), order = random_weight(rng, (40, 3), 32, 4), rng.permutation(96).astype("i4")
    x, rounded = off_the_grid(rng, 5, 96, 32)
    scattered, values = np.empty_like(x), np.empty_like(in_order)
    scattered[:, order], values[:, order] = x, in_order
    packed = pack(kernels, dataclasses.replace(weight, order=order))
    expected = (rounded if kernels.are_native else x) @ in_order.T
    np.testing.assert_allclose(kernels.matmul(scattered, packed, 40), expected, atol=1e-4)
    np.testing.assert_array_equal(kernels.take_rows(packed, np.int32([3, 39])), values[[3, 39]])


@each(XLA, *NATIVE)
def test_the_search_loses_less_than_rounding_between_the_extremes(kernels):
    rng = np.random.default_rng(0)
    matrix = (rng.standard_t(8, (2, 301, 128)) * rng.uniform(0.01, 2, (2, 301, 1))).astype("f4")
    matrix[0, 0], matrix[0, 1], matrix[0, 2] = 0, 3, -np.abs(matrix[0, 2])
    weight, groups = quantise_int4(matrix, 64, kernels.search_groups), matrix.reshape(-1, 64).astype(float)
    assert (weight.bits, weight.group, weight.shape) == (4, 64, matrix.shape)
    np.testing.assert_allclose(weight.widen()[0, :2], matrix[0, :2], rtol=1e-4)

    low = groups.min(1, keepdims=True, initial=0)
    steps = np.maximum((groups.max(1, keepdims=True, initial=0) - low) / 15, 1e-30)
    zeros = np.round(-low / steps)
    plain = (np.clip(np.round(groups / steps) + zeros, 0, 15) - zeros) * steps
    assert np.square(weight.widen() - matrix).sum() < 0.92 * np.square(plain - groups).sum()
    # Builds may break a tie between two candidates differently, since their sums round differently.
    assert np.mean(weight.codes == quantise_int4(matrix, 64, XLA.search_groups).codes) > 0.995
