"""Compares every implementation of each hot operation with float64 NumPy and with the XLA reference."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from jaxspec.config import PAGE_SIZE
from jaxspec.cpu_kernels.library import usable_instruction_sets
from jaxspec.numerics import noise
from jaxspec.numerics.quantization import Int8, quantise
from jaxspec.ops.kernels import XLA, cpu_kernels, pallas_kernels
from tests.conftest import cases

ON_GPU = jax.default_backend() == "gpu"
PALLAS = pallas_kernels(interpret=not ON_GPU)
# The GPU check runs from a bare checkout, where the CPU kernels are not built.
WITHOUT_NATIVE = ON_GPU or os.environ.get("JAXSPEC_TEST_WITHOUT_CPU_KERNELS")
NATIVE = [] if WITHOUT_NATIVE else [cpu_kernels(name) for name in usable_instruction_sets()]
SEEDS = st.integers(0, 2**32 - 1)


def each(*kernels):
    """Runs a test with each of these kernels. CI skips every CPU build but the one that an engine would choose."""
    marked = [pytest.param(one, marks=[pytest.mark.exhaustive] * (one in NATIVE[:-1])) for one in kernels]
    return pytest.mark.parametrize("kernels", marked, ids=lambda one: one.names[1])


def rounded(array, dtype):
    return np.asarray(array).astype(jnp.dtype(dtype))


@each(XLA, *NATIVE)
@settings(max_examples=25)
@given(SEEDS, st.integers(1, 33), st.integers(1, 300), st.integers(1, 200), st.sampled_from(["f4", "f2", "bfloat16"]))
def test_matmul_and_lookup(kernels, seed, rows, outputs, inputs, dtype):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, inputs)).astype(np.float32) * (rng.random((rows, 1)) < 0.8)
    weight = rounded(rng.normal(size=(outputs, inputs)), dtype)
    packed = jnp.asarray(kernels.pack(weight))
    np.testing.assert_allclose(kernels.matmul(x, packed, outputs), x.astype(float) @ weight.astype(float).T, atol=1e-4)
    ids = rng.integers(0, outputs, (2, 3), np.int32)
    np.testing.assert_array_equal(np.asarray(kernels.take_rows(packed, ids), np.float32), weight[ids].astype("f4"))


def expert_case(seed, rows, count, outputs, inputs, dtype):
    """Returns inputs for the expert matmul. The matrices of unused experts are NaN, so reading one fails the test."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, inputs)) * (rng.random((rows, 1)) < 0.9)
    # The last expert gets about half of the rows, so that it spans several tiles.
    experts = np.minimum(rng.integers(-1, 2 * count, rows, np.int32), count - 1)
    stack = rng.normal(size=(count, outputs, inputs))
    stack[np.setdiff1d(np.arange(count), experts)] = np.nan
    return x, rounded(stack, dtype), experts


def check_expert_matmul(kernels, x, stack, experts):
    products = np.einsum("ri,roi->ro", x.astype(float), stack[experts].astype(float))
    actual = jax.jit(kernels.expert_matmul, static_argnums=3)(x, kernels.pack(stack), experts, stack.shape[1])
    np.testing.assert_allclose(actual, np.where(experts[:, None] >= 0, products, 0), atol=1e-4, equal_nan=False)


@each(XLA, PALLAS, *NATIVE)
@settings(max_examples=15)
@given(SEEDS, st.integers(1, 70), st.integers(1, 12), st.integers(1, 150), st.integers(1, 70), st.booleans())
def test_expert_matmul(kernels, seed, rows, count, outputs, inputs, half):
    x, stack, experts = expert_case(seed, rows, count, outputs, inputs, "bfloat16" if half else "f4")
    check_expert_matmul(kernels, x.astype("f4"), stack, experts)
    check_expert_matmul(kernels, x.astype("f4"), stack, np.full_like(experts, -1))


@pytest.mark.parametrize("rows", [8, 300])
def test_pallas_expert_matmul_matches_numpy_in_bfloat16(rows):
    x, stack, experts = expert_case(0, rows, 6, 100, 200, "bfloat16")
    check_expert_matmul(PALLAS, rounded(x, "bfloat16"), stack, experts)


@each(*NATIVE)
def test_every_float16_value_converts_exactly_to_float32(kernels):
    weight = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    widened = kernels.take_rows(kernels.pack(weight), np.arange(256, dtype=np.int32))
    np.testing.assert_array_equal(widened, weight.astype(np.float32))


@each(*NATIVE)
def test_a_row_of_a_native_matmul_does_not_depend_on_the_other_rows(kernels):
    rng = np.random.default_rng(0)
    x, packed = rng.normal(size=(31, 96)).astype("f4"), kernels.pack(rounded(rng.normal(size=(333, 96)), "bfloat16"))
    together = kernels.matmul(x, packed, 333)
    for rows in range(1, 16):
        np.testing.assert_array_equal(kernels.matmul(x[:rows], packed, 333), together[:rows])


def attention_case(seed, width, kv_heads, group, dim, dtype="f4", longest=150):
    """Returns attention inputs for three sequences in shuffled pages. The rest of the cache is NaN."""
    rng = np.random.default_rng(seed)
    starts, counts = rng.integers(0, longest, 3, np.int32), rng.integers(0, width + 1, 3, np.int32)
    counts[0] = width
    table_width = (longest + width) // PAGE_SIZE + 2
    table = 1 + rng.permutation(3 * table_width).reshape(3, table_width).astype(np.int32)
    pages = np.full((table.size + 1, 2, kv_heads, PAGE_SIZE, dim), np.nan)
    for row, length in enumerate(starts + counts):
        positions = np.arange(length)
        pages[table[row, positions // PAGE_SIZE], :, :, positions % PAGE_SIZE] = rng.normal(
            size=(length, 2, kv_heads, dim)
        )
        table[row, -(-length // PAGE_SIZE) :] = 0
    return (
        rounded(rng.normal(size=(3, width, kv_heads * group, dim)), dtype),
        rounded(pages, dtype),
        table,
        starts,
        counts,
    )


def dense_attention(queries, pages, table, starts, counts, scale, window, causal, anchors):
    out, group = np.zeros(queries.shape), queries.shape[2] // pages.shape[2]
    for row, (start, count) in enumerate(zip(starts, counts, strict=True)):
        for index in range(count):
            edge = start + index if anchors is None else min(start + index, anchors[row])
            seen = np.arange(max(edge + 1 - window, 0) if window else 0, start + (index + 1 if causal else count))
            entries = pages[table[row, seen // PAGE_SIZE], :, :, seen % PAGE_SIZE].astype(float).repeat(group, axis=2)
            scores = np.einsum("hd,khd->hk", queries[row, index].astype(float), entries[:, 0]) * scale
            out[row, index] = np.einsum("hk,khd->hd", special.softmax(scores, axis=1), entries[:, 1])
    return out


def in_kernel_layout(attend, pages):
    """Returns the pages in the layout that `attend` reads. The native kernels keep each page's keys transposed."""
    if not any(attend is kernels.paged_attention for kernels in NATIVE):
        return pages
    return np.stack([pages[:, 0].swapaxes(2, 3).reshape(pages[:, 0].shape), pages[:, 1]], axis=1)


def check_attention(attend, case, window=None, causal=True, anchors=None):
    options = {"scale": case[0].shape[-1] ** -0.5, "window": window, "causal": causal, "anchors": anchors}
    actual = jax.jit(functools.partial(attend, **options))(case[0], in_kernel_layout(attend, case[1]), *case[2:])
    assert actual.dtype == case[0].dtype
    for expected in (
        dense_attention(*case, **options),
        jax.jit(functools.partial(XLA.paged_attention, **options))(*case),
    ):
        tolerance = 1e-5 if actual.dtype == np.float32 else 2e-2
        np.testing.assert_allclose(
            np.asarray(actual, float), np.asarray(expected, float), atol=tolerance, equal_nan=False
        )


@each(XLA, PALLAS, *NATIVE)
@settings(max_examples=20)
@given(
    SEEDS,
    st.sampled_from([1, 2, 5, 19]),
    st.integers(1, 3),
    st.sampled_from([1, 3, 4]),
    st.sampled_from([6, 16, 24, 64]),
    st.sampled_from([None, 1, 8, 40]),
    st.booleans(),
)
def test_attention(kernels, seed, width, kv_heads, group, dim, window, causal):
    check_attention(kernels.paged_attention, attention_case(seed, width, kv_heads, group, dim), window, causal)


@each(XLA, PALLAS, *NATIVE)
@pytest.mark.parametrize("causal", [True, False])
def test_a_sliding_window_stops_moving_at_its_anchor(kernels, causal):
    case = attention_case(3, 19, 2, 2, 16)
    check_attention(kernels.paged_attention, case, 8, causal, anchors=case[3] + np.array([-1, -20, 4], np.int32))


@pytest.mark.parametrize("dim", cases([64, 80, 128, 256, 512], [80]))
@pytest.mark.parametrize("dtype", ["f4", "bfloat16"])
@pytest.mark.parametrize("width", [5, 48])
def test_pallas_attention_matches_the_reference_at_each_head_size(dim, dtype, width):
    check_attention(PALLAS.paged_attention, attention_case(dim, width, 2, 2, dim, dtype))


@each(XLA, PALLAS, *NATIVE)
def test_a_nan_key_reaches_only_the_queries_that_see_it(kernels):
    queries, pages, table, starts, counts = attention_case(0, 5, 1, 2, 16)
    position = starts[0] + 3
    pages[table[0, position // PAGE_SIZE], 0, :, position % PAGE_SIZE, 0] = np.nan
    pages = jnp.asarray(in_kernel_layout(kernels.paged_attention, pages))
    out = np.asarray(kernels.paged_attention(queries, pages, table, starts, counts, scale=1.0))
    assert np.isnan(out[0, 3:]).all()
    assert np.isfinite(out[0, :3]).all()
    assert np.isfinite(out[1:]).all()


@each(*NATIVE)
@pytest.mark.parametrize(("dim", "window"), [(64, None), (22, 40)])
def test_native_attention_does_not_depend_on_the_other_queries(kernels, dim, window):
    queries, pages, table, starts, counts = attention_case(2, 19, 2, 3, dim)
    attend = functools.partial(kernels.paged_attention, scale=0.3, window=window)
    pages = in_kernel_layout(kernels.paged_attention, pages)
    together = attend(queries, pages, table, starts, counts)[0]
    for first, width in [(0, 1), (18, 1), (3, 2), (7, 9)]:
        alone = attend(queries[:1, first : first + width], pages, table[:1], starts[:1] + first, np.int32([width]))
        np.testing.assert_array_equal(alone[0], together[first : first + width])


@each(XLA, *NATIVE)
def test_write_pages_stores_tokens_drops_padding_and_marks_non_finite_values(kernels):
    rng = np.random.default_rng(0)
    pages, keys, values = (rng.normal(size=shape).astype("f4") for shape in [(4, 2, 3, 16, 6), *[(2, 2, 3, 6)] * 2])
    values[1, 0, 2, 5] = np.inf
    ids, offsets, expected = np.int32([[3, 1], [1, 4]]), np.int32([[15, 0], [7, 2]]), pages.copy()
    for place in [(0, 0), (0, 1), (1, 0)]:
        expected[ids[place], :, :, offsets[place]] = keys[place], values[place]
    expected[1, :, 2, 7, 5] = np.nan, 0
    stored = functools.partial(in_kernel_layout, kernels.paged_attention)
    written = kernels.write_pages(jnp.asarray(stored(pages)), keys, values, ids, offsets)
    np.testing.assert_array_equal(written, stored(expected))


@each(XLA, *NATIVE)
@pytest.mark.parametrize("shape", [(1, 1, 1, 2), (2, 3, 2, 38), (3, 50, 4, 128)])
def test_norm_gate_and_rope_match_numpy(kernels, shape):
    rng, size = np.random.default_rng(0), shape[-1]
    x, gain = (rng.normal(size=shape) * 5).astype("f4"), rng.normal(size=size).astype("f4")
    wide = x.astype(float)
    normalised = wide / np.sqrt(np.mean(wide**2, -1, keepdims=True) + 0.1)
    np.testing.assert_allclose(kernels.normalise(x, 0.1), normalised, atol=1e-5)
    np.testing.assert_allclose(kernels.normalise(x, 0.1, gain), normalised * gain, atol=1e-5)
    gates, up = np.split(wide, 2, -1)
    np.testing.assert_allclose(kernels.gate(x, jax.nn.silu), gates * special.expit(gates) * up, atol=1e-4)
    gelu = gates / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gates + 0.044715 * gates**3)))
    np.testing.assert_allclose(kernels.gate(x, jax.nn.gelu), gelu * up, atol=1e-4)
    for pairs in (size // 2, size // 4):
        angles = rng.uniform(0, 7, (*shape[:2], 1, pairs)).astype("f4")
        turned = (wide[..., :pairs] + 1j * wide[..., pairs : 2 * pairs]) * np.exp(1j * angles)
        expected = np.concatenate([turned.real, turned.imag, wide[..., 2 * pairs :]], -1)
        np.testing.assert_allclose(kernels.rotate(x, np.cos(angles), np.sin(angles)), expected, atol=1e-5)


@each(XLA, PALLAS, *NATIVE)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 333, 48), (17, 70, 101)])
def test_each_operation_matches_numpy_with_int8_weights(kernels, rows, outputs, inputs):
    rng = np.random.default_rng(0)
    x, original = rng.normal(size=(rows, inputs)).astype("f4"), rng.normal(size=(3, outputs, inputs)).astype("f4")
    original *= rng.uniform(0, 2, (3, outputs, 1)) * (np.arange(outputs) != 5)[:, None]
    values, scales = quantise(original)
    weights = values * scales[..., None]
    assert np.all(np.abs(weights - original) <= np.abs(original).max(-1, keepdims=True) / 253)

    one, stack = (Int8(jnp.asarray(kernels.pack(values[i])), jnp.asarray(scales[i])) for i in (1, ...))
    products, experts = x.astype(float) @ weights[1].T, (np.arange(rows, dtype=np.int32) + 2) % 4 - 1
    np.testing.assert_allclose(kernels.matmul(x, one, outputs - 3), products[:, :-3], atol=1e-4)
    np.testing.assert_array_equal(kernels.take_rows(one, np.int32([outputs - 1, 0])), weights[1, [-1, 0]])
    expected = np.einsum("ri,roi->ro", x.astype(float), weights[experts]) * (experts[:, None] >= 0)
    np.testing.assert_allclose(
        kernels.expert_matmul(jnp.asarray(x), stack, jnp.asarray(experts), outputs), expected, atol=1e-4
    )
    winners, best = kernels.local_argmax(x, one, np.zeros(rows, "f4"), np.zeros((rows, 2), "u4"), vocab_size=outputs)
    np.testing.assert_array_equal(winners, products.argmax(1))
    np.testing.assert_allclose(best, products.max(1), atol=1e-4)


def local_argmax(kernels, x, weight, temperatures=None, keys=None, token_ids=None, **options):
    temperatures = np.zeros(len(x), np.float32) if temperatures is None else temperatures
    keys = np.zeros((len(x), 2), np.uint32) if keys is None else keys
    run = jax.jit(functools.partial(kernels.local_argmax, **{"vocab_size": len(weight), **options}))
    return jax.device_get(run(x, kernels.pack(weight), temperatures, keys, token_ids=token_ids))


@each(XLA, PALLAS, *NATIVE)
@settings(max_examples=20)
@given(SEEDS, st.integers(1, 20), st.integers(2, 700), st.sampled_from([8, 48, 100]), *[st.booleans()] * 3)
def test_local_argmax(kernels, seed, rows, outputs, hidden, capped, mapped, half):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, hidden)).astype("f4") * (rng.random((rows, 1)) < 0.9)
    weight = rounded(rng.normal(size=(outputs, hidden)) * hidden**-0.5, "bfloat16" if half else "f4")
    temperatures, keys = rng.choice([0, 0.7, 2], rows).astype("f4"), rng.integers(0, 2**32, (rows, 2), np.uint32)
    ids = rng.permutation(2 * outputs)[:outputs].astype(np.int32) if mapped else np.arange(outputs)
    vocab_size = int(np.sort(ids)[rng.integers(outputs // 2, outputs)]) + 1

    products = x.astype(float) @ weight.astype(float).T
    scores = np.full((rows, 2 * outputs), -np.inf)
    scores[:, ids] = 2 * np.tanh(products / 2) if capped else products
    scores = scores[:, :vocab_size] + temperatures[:, None] * np.asarray(
        noise.gumbel(keys[:, :1], keys[:, 1:], np.arange(vocab_size))
    )

    options = {"vocab_size": vocab_size, "soft_cap": 2.0 if capped else None, "token_ids": ids if mapped else None}
    winners, best = local_argmax(kernels, x, weight, temperatures, keys, **options)
    np.testing.assert_array_equal(winners, scores.argmax(1))
    np.testing.assert_allclose(best, scores.max(1), atol=1e-4)


@pytest.mark.parametrize(("rows", "hidden"), [(1, 64), (5, 576), (70, 200)])
def test_pallas_local_argmax_matches_xla_in_bfloat16(rows, hidden):
    rng = np.random.default_rng(0)
    x, weight = (rounded(rng.normal(size=(count, hidden)), "bfloat16") for count in (rows, 333))
    sampling = np.full(rows, 5, "f4"), rng.integers(0, 2**32, (rows, 2), np.uint32)
    actual, expected = (local_argmax(kernels, x, weight, *sampling) for kernels in (PALLAS, XLA))
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-5)


@each(XLA, *NATIVE)
@pytest.mark.parametrize("size", [1, 1003])
def test_top_two_returns_the_best_token_and_the_two_best_scores(kernels, size):
    rng, temperatures = np.random.default_rng(0), np.float32([0, 0, 0.7, 3, 0, 0.7, 1, 1])
    logits, keys = rng.normal(size=(8, size)).astype("f4"), rng.integers(0, 2**32, (8, 2), np.uint32)
    logits[1] = logits[1].round()  # Rounding creates ties.
    logits[4:6, :-1], logits[6], logits[7, size // 2] = -np.inf, -np.inf, np.nan
    scores = logits + temperatures[:, None] * np.asarray(noise.gumbel(keys[:, :1], keys[:, 1:], np.arange(size)))
    ranked = np.sort(np.pad(scores[:6], ((0, 0), (1, 0)), constant_values=-np.inf))
    winners, best, runners_up = map(np.asarray, jax.jit(kernels.top_two)(logits, temperatures, keys))
    np.testing.assert_array_equal(winners, [*scores[:6].argmax(1), 0, 0])
    np.testing.assert_allclose(best, [*ranked[:, -1], -np.inf, np.nan], atol=1e-5)
    np.testing.assert_allclose(runners_up[:6], ranked[:, -2], atol=1e-5)


def argmax_of(kernels, logits, **options):
    """Returns the token and the score that `local_argmax` gives for a head that produces these logits."""
    weight = np.pad(np.asarray(logits, np.float32)[:, None], ((0, 0), (0, 15)))
    (winner,), (score,) = local_argmax(kernels, np.eye(1, 16, dtype=np.float32), weight, **options)
    return winner, score


@each(XLA, PALLAS, *NATIVE)
class TestArgmaxEdgeCases:
    SIZE = 1001  # This is not a multiple of any tile size.

    def logits(self, fill, **values):
        logits = np.full(self.SIZE, fill, np.float32)
        for name, value in values.items():
            logits[int(name.removeprefix("at"))] = value
        return logits

    def test_padding_loses_to_negative_logits(self, kernels):
        assert argmax_of(kernels, self.logits(-5, at1000=-2)) == (1000, -2)
        assert argmax_of(kernels, self.logits(-5, at7=-2, at900=9), vocab_size=900) == (7, -2)

    def test_the_lowest_id_wins_a_tie_across_tiles(self, kernels):
        assert argmax_of(kernels, self.logits(0, at130=1, at131=1, at640=1, at1000=1)) == (130, 1)

    def test_the_lowest_mapped_id_wins_a_tie(self, kernels):
        ids = np.random.default_rng(0).permutation(3000)[: self.SIZE].astype(np.int32)
        logits = self.logits(0, at3=1, at4=1, at500=1, at999=1)
        assert argmax_of(kernels, logits, vocab_size=3000, token_ids=ids) == (ids[logits == 1].min(), 1)

    def test_a_row_of_minus_infinity_gives_token_0(self, kernels):
        assert argmax_of(kernels, self.logits(-np.inf)) == (0, -np.inf)

    @pytest.mark.parametrize("place", ["at0", "at500", "at1000"])
    def test_a_nan_logit_gives_token_0_and_a_nan_score(self, kernels, place):
        winner, score = argmax_of(kernels, self.logits(0, at200=1, at800=2, **{place: np.nan}))
        assert winner == 0
        assert np.isnan(score)

    def test_a_nan_in_the_padding_is_masked(self, kernels):
        assert argmax_of(kernels, self.logits(0, at5=1, at1000=np.nan), vocab_size=1000) == (5, 1)
