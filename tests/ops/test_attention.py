"""Compares every implementation of paged attention and of the cache write with float64 NumPy and with XLA."""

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
from jaxspec.numerics.quantization import Int8, quantise
from jaxspec.ops import pallas_backends
from jaxspec.ops.kernels import XLA, cpu_kernels
from jaxspec.ops.matmul import split_matmul
from jaxspec.ops.norm_rope_write import HeadLayout
from tests.conftest import cases

ON_GPU = jax.default_backend() == "gpu"
# The GPU check runs from a bare checkout, where the CPU kernels are not built.
WITHOUT_NATIVE = ON_GPU or os.environ.get("JAXSPEC_TEST_WITHOUT_CPU_KERNELS")
NATIVE = [] if WITHOUT_NATIVE else [f"cpu-{name}" for name in usable_instruction_sets()]
PALLAS = ["pallas-triton", "pallas-mosaic"]
EVERY_BACKEND = ["xla", *PALLAS, *NATIVE]


def each(*backends):
    """Runs a test with each of these backends. CI skips every CPU build but the one that an engine would choose."""
    return pytest.mark.parametrize("backend", cases(backends, set(backends) - set(NATIVE[:-1])))


def kernel(backend, operation="paged_attention"):
    """Returns the backend's own kernel, with no fallback, or skips the test if this JAX lacks the backend."""
    family, _, name = backend.partition("-")
    if family != "pallas":
        return getattr(cpu_kernels(name) if name else XLA, operation)
    if name not in pallas_backends.installed():
        pytest.skip(f"JAX {jax.__version__} cannot run the {name} kernels")
    return pallas_backends.load(name, operation, interpret=not ON_GPU).run


def rounded(array, dtype):
    return np.asarray(array).astype(jnp.dtype(dtype))


def in_layout(backend, pages):
    """Returns the pages in the layout that the backend reads. The native kernels keep each page's keys transposed."""
    if backend not in NATIVE or pages.shape[1] == 1:
        return pages
    return np.stack([pages[:, 0].swapaxes(2, 3).reshape(pages[:, 0].shape), pages[:, 1]], axis=1)


def attention_case(backend, seed, width, kv_heads, group, dim, dtype=None, starts=None, capacity=0):
    """Returns attention inputs for sequences in shuffled pages. The rest of the cache is NaN.

    Mosaic GPU takes only 16-bit types and multiples of 64 dimensions, so its head size is rounded up.
    """
    if backend == "pallas-mosaic":
        dim, dtype = dim + -dim % 64, dtype or "bfloat16"
    rng = np.random.default_rng(seed)
    table_width = max(max(starts or [150]) + width, capacity) // PAGE_SIZE + 2
    starts = rng.integers(0, 150, 3, np.int32) if starts is None else np.int32(starts)
    counts = rng.integers(0, width + 1, len(starts), np.int32)
    counts[0] = width
    table = 1 + rng.permutation(len(starts) * table_width).reshape(-1, table_width).astype(np.int32)
    pages = np.full((table.size + 1, 2, kv_heads, PAGE_SIZE, dim), np.nan)
    for row, length in enumerate(starts + counts):
        columns, offsets = np.divmod(np.arange(length), PAGE_SIZE)
        pages[table[row, columns], :, :, offsets] = rng.normal(size=(length, 2, kv_heads, dim))
        table[row, -(-length // PAGE_SIZE) :] = 0
    queries = rng.normal(size=(len(starts), width, kv_heads * group, dim))
    return rounded(queries, dtype or "f4"), rounded(pages, dtype or "f4"), table, starts, counts


def dense_attention(queries, pages, table, starts, counts, scale, window, causal, anchors, sinks=None, value_dim=None):
    out, group = np.zeros(queries.shape)[..., :value_dim], queries.shape[2] // pages.shape[2]
    for row, (start, count) in enumerate(zip(starts, counts, strict=True)):
        for index in range(count):
            edge = start + index if anchors is None else min(start + index, anchors[row])
            seen = np.arange(max(edge + 1 - window, 0) if window else 0, start + (index + 1 if causal else count))
            entries = pages[table[row, seen // PAGE_SIZE], :, :, seen % PAGE_SIZE].astype(float).repeat(group, axis=2)
            scores = np.einsum("hd,khd->hk", queries[row, index].astype(float), entries[:, 0]) * scale
            weights = special.softmax(scores if sinks is None else np.c_[scores, sinks], axis=1)[:, : len(seen)]
            out[row, index] = np.einsum("hk,khd->hd", weights, entries[:, -1, :, :value_dim])
    return out


def attend(backend, queries, pages, *arrays, **options):
    run = jax.jit(functools.partial(kernel(backend), **{"scale": queries.shape[-1] ** -0.5} | options))
    return np.asarray(run(queries, in_layout(backend, pages), *arrays))


def check_attention(backend, case, **options):
    options = {"scale": case[0].shape[-1] ** -0.5, "window": None, "causal": True, "anchors": None} | options
    actual = attend(backend, *case, **options)
    assert actual.dtype == case[0].dtype
    tolerance = 1e-5 if actual.dtype == np.float32 else 2e-2
    for expected in dense_attention(*case, **options), attend("xla", *case, **options):
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), atol=tolerance, equal_nan=False)


@each(*EVERY_BACKEND)
def test_attention_matches_numpy_at_random_shapes(backend):
    kernel(backend)

    @settings(max_examples=6 if backend == "pallas-mosaic" else 20)  # Its interpreter takes seconds for each.
    @given(
        st.integers(0, 2**32 - 1),
        st.sampled_from([1, 2, 5, 19]),
        st.integers(1, 3),
        st.sampled_from([1, 3, 4]),
        st.sampled_from([6, 16, 24, 64]),
        st.sampled_from([None, 1, 8, 40]),
        st.booleans(),
    )
    def check(seed, width, kv_heads, group, dim, window, causal):
        check_attention(
            backend, attention_case(backend, seed, width, kv_heads, group, dim), window=window, causal=causal
        )

    check()


@each(*EVERY_BACKEND)
@pytest.mark.parametrize("causal", [True, False])
def test_a_sliding_window_stops_moving_at_its_anchor(backend, causal):
    case = attention_case(backend, 3, 19, 2, 2, 16)
    check_attention(backend, case, window=8, causal=causal, anchors=case[3] + np.int32([-1, -20, 4]))


@pytest.mark.parametrize(
    ("backend", "width", "window"),
    [
        pytest.param(backend, *one, marks=[pytest.mark.exhaustive] * (backend in NATIVE[:-1] + PALLAS * (one[0] > 2)))
        for backend in EVERY_BACKEND
        for one in [(2, None), (70, 8)]
    ],
)
def test_a_sink_joins_the_softmax_once(backend, width, window):
    """The first sequence's queries see keys of two splits. The window does so only as it passes position 256."""
    case = attention_case(backend, 4, width, 2, 3, 16, starts=(255 if window else 300, 0, 20))
    check_attention(backend, case, window=window, sinks=np.float32([6, -2, 0.5, 200, 3, -200]))


def latent_case(backend, width, heads, dim, **options):
    queries, pages, *arrays = attention_case(backend, dim, width, 1, heads, dim, **options)
    return queries, pages[:, :1], *arrays


@each("xla", "pallas-triton", *NATIVE)
@pytest.mark.parametrize(("width", "heads", "dim", "value_dim"), [(2, 20, 576, 512), (19, 3, 30, 22)])
def test_latent_attention_takes_its_values_from_the_keys(backend, width, heads, dim, value_dim):
    check_attention(backend, latent_case(backend, width, heads, dim, starts=(300, 0, 20)), value_dim=value_dim)


# Each has its backend, width, heads, dim, value_dim and dtype. At a width of 70, one program merges the splits.
LATENTS = {
    "GLM-4.7-Flash": ("pallas-mosaic", 4, 20, 576, 512, "bfloat16"),
    "a chunk": ("pallas-mosaic", 70, 1, 576, 512, "bfloat16"),
    "more heads than a tile has rows": ("pallas-mosaic", 1, 128, 192, 128, "float16"),
    "three steps of columns": ("pallas-mosaic", 2, 3, 448, 384, "bfloat16"),
    "DeepSeek-V3": ("pallas-triton", 2, 128, 576, 512, "bfloat16"),
    "a chunk in 16 bits": ("pallas-triton", 70, 3, 576, 512, "bfloat16"),
    "an uneven second tile": ("pallas-triton", 70, 3, 42, 22, "f4"),
    "a value shorter than the rest": ("pallas-triton", 2, 3, 64, 10, "f4"),
}


@pytest.mark.parametrize("name", cases(LATENTS, ["three steps of columns", "an uneven second tile"]))
def test_pallas_latent_attention_matches_numpy_with_sinks_too(name):
    backend, width, heads, dim, value_dim, dtype = LATENTS[name]
    case = latent_case(backend, width, heads, dim, dtype=dtype, starts=(254, 3))
    check_attention(backend, case, value_dim=value_dim, sinks=np.linspace(-2, 6, heads, dtype="f4"))


@pytest.mark.parametrize("backend", cases(EVERY_BACKEND, ["xla", "pallas-triton", *NATIVE[-1:]]))
def test_a_latent_that_is_not_finite_reaches_only_the_queries_that_see_it(backend):
    queries, pages, table, starts, counts = latent_case(backend, 5, 2, 192, starts=(254, 20))
    column, offset = divmod(starts[0] + 3, PAGE_SIZE)
    latents = np.ones((1, 2, 1, 192), pages.dtype)
    latents[0, 0, 0, 7] = np.inf
    places = np.int32([[table[0, column], len(pages)]]), np.int32([[offset, 0]])  # The second token is padding.
    written = np.asarray(XLA.write_latents(jnp.asarray(pages), latents, *places))
    out = attend(backend, queries, written, table, starts, counts, value_dim=128).astype(float)
    assert np.isnan(out[0, 3:]).all()
    before = attend(backend, queries, pages, table, starts, counts, value_dim=128).astype(float)
    np.testing.assert_array_equal(np.r_[out[0, :3], out[1]], np.r_[before[0, :3], before[1]])
    assert np.isfinite(before).all()


HEAD_SIZES = [
    *[("pallas-triton", dim, dtype) for dim in (64, 80, 128, 256, 512) for dtype in ("f4", "bfloat16")],
    *[("pallas-mosaic", dim, "bfloat16") for dim in (64, 128, 192, 256, 512)],
    ("pallas-mosaic", 128, "float16"),
]


@pytest.mark.parametrize(
    ("backend", "dim", "dtype"),
    [pytest.param(*one, marks=[pytest.mark.exhaustive] * (one[1] not in (80, 256))) for one in HEAD_SIZES],
)
@pytest.mark.parametrize("width", [2, 70], ids=["splits in parallel", "splits in turn"])
def test_pallas_attention_matches_numpy_at_each_head_size(backend, dim, dtype, width):
    check_attention(backend, attention_case(backend, dim, width, 1, 2, dim, dtype, starts=(255, 3)))


@each(*PALLAS)
@pytest.mark.parametrize(("longest", "window"), [(4400, None), (1100, 300)])
def test_pallas_attention_matches_numpy_when_a_split_has_several_stripes(backend, longest, window):
    case = attention_case(backend, 1, 3, 1, 2, 16, starts=(longest, 254, 0))
    check_attention(backend, case, window=window, scale=0.4)  # The scale lets every lost key show.


@each("pallas-mosaic")
def test_a_mosaic_program_takes_several_tasks_in_turn(backend, monkeypatch):
    module = pytest.importorskip("jaxspec.pallas_kernels.mosaic.paged_attention")
    choose = module.choose_tiling
    monkeypatch.setattr(module, "choose_tiling", lambda *args: choose(*args)._replace(programs=5))
    check_attention(backend, attention_case(backend, 0, 2, 2, 3, 64, starts=(300, 40, 130), capacity=900), scale=0.11)


@pytest.mark.exhaustive
@each("pallas-mosaic")
@pytest.mark.parametrize("width", [2, 70], ids=["splits in parallel", "splits in turn"])
def test_two_mosaic_warpgroups_take_several_tasks_in_turn(backend, monkeypatch, width):
    kernel(backend)
    module = pytest.importorskip("jaxspec.pallas_kernels.mosaic.paged_attention")
    choose = module.choose_tiling
    monkeypatch.setattr(module, "choose_tiling", lambda *args: choose(*args)._replace(programs=1))
    check_attention(backend, latent_case(backend, width, 1, 320, starts=(300, 40)), value_dim=256, window=200)


@each(*EVERY_BACKEND)
def test_a_nan_key_reaches_only_the_queries_that_see_it(backend):
    queries, pages, table, starts, counts = attention_case(backend, 0, 5, 1, 2, 16, starts=(254, 20))
    position = starts[0] + 3
    pages[table[0, position // PAGE_SIZE], 0, :, position % PAGE_SIZE, 0] = np.nan
    out = attend(backend, queries, pages, table, starts, counts, scale=1.0).astype(float)
    assert np.isnan(out[0, 3:]).all()
    assert np.isfinite(out[0, :3]).all()
    assert np.isfinite(out[1:]).all()


@each(*PALLAS, *NATIVE)
@pytest.mark.parametrize(("dim", "window"), [(64, None), (22, 300)])
def test_a_tokens_bits_do_not_depend_on_the_depth_the_chunk_or_the_batch(backend, dim, window):
    """The chunk merges its splits in one program, and the narrower calls give each split a program of its own."""
    check_bits(backend, *attention_case(backend, 2, 70, 1, 3, dim, starts=(740, 9)), window=window)


@pytest.mark.parametrize("backend", cases([*PALLAS, *NATIVE], ["pallas-triton", *NATIVE[-1:]]))
def test_sinks_and_latents_keep_a_tokens_bits_too(backend):
    case = latent_case(backend, 70, 3, 144, starts=(230, 9))
    check_bits(backend, *case, value_dim=128, sinks=np.float32([5.3, -1, 7.7]))


def check_bits(backend, queries, pages, table, starts, counts, **options):
    chunk = attend(backend, queries, pages, table, starts, counts, **options)[0]
    for first, width, rows in [(69, 1, [0]), (26, 5, [1, 0])]:
        part, lengths = queries[rows, first : first + width], (starts[rows] + first, np.int32([0, width])[-len(rows) :])
        wider_table = np.pad(table[rows], ((0, 0), (0, 40)))
        alone = attend(backend, part, pages, wider_table, *lengths, **options)[-1]
        np.testing.assert_array_equal(alone, chunk[first : first + width])


@each("xla", *NATIVE)
def test_write_pages_stores_tokens_drops_padding_and_marks_non_finite_values(backend):
    rng = np.random.default_rng(0)
    pages, keys, values = (rng.normal(size=shape).astype("f4") for shape in [(4, 2, 3, 16, 6), *[(2, 2, 3, 6)] * 2])
    values[1, 0, 2, 5] = np.inf
    ids, offsets, expected = np.int32([[3, 1], [1, 4]]), np.int32([[15, 0], [7, 2]]), pages.copy()
    for place in [(0, 0), (0, 1), (1, 0)]:
        expected[ids[place], :, :, offsets[place]] = keys[place], values[place]
    expected[1, :, 2, 7, 5] = np.nan, 0
    written = kernel(backend, "write_pages")(jnp.asarray(in_layout(backend, pages)), keys, values, ids, offsets)
    np.testing.assert_array_equal(written, in_layout(backend, expected))


# Each family has its layout, head size, number of rotated pairs, whether it has head norms, and whether values do.
FAMILIES = {
    "Llama": (HeadLayout.of(2, 1), 64, 32, False, False),
    "Qwen3": (HeadLayout.of(4, 2), 128, 64, True, False),
    "Qwen3.5": (HeadLayout.of(2, 1, gated=True), 256, 32, True, False),
    "Gemma 4": (HeadLayout.of(2, 1, keys_as_values=True), 512, 256, True, True),
    "Nemotron-H": (HeadLayout.of(2, 1), 128, 0, False, False),
    "DFlash's context": (HeadLayout.of(0, 2), 128, 64, True, False),
}


@each("xla", "pallas-mosaic", *NATIVE)
@pytest.mark.parametrize("family", FAMILIES)
def test_norm_rope_write_matches_numpy_and_leaves_the_other_positions_alone(backend, family):
    layout, dim, pairs, has_norms, normalise_values = FAMILIES[family]
    rng, dtype = np.random.default_rng(0), "bfloat16" if backend == "pallas-mosaic" else "f4"
    terms = rng.normal(size=(3, 2, 2, layout.values.stop, dim)).astype("f4")
    if not normalise_values:
        terms[2, 1, 0, -1, 5] = np.inf
    pages = rounded(rng.normal(size=(4, 2, len(layout.keys), PAGE_SIZE, dim)), dtype)
    ids, offsets = np.int32([[3, 1], [1, 4]]), np.int32([[15, 0], [7, 2]])  # The last token is padding.
    angles, gains = rng.uniform(0, 7, (2, 2, 1, pairs)).astype("f4"), rng.uniform(0.5, 1.5, (2, dim)).astype("f4")

    def normalised(x):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 0.5)

    def prepared(x, gain):
        x = normalised(x) * gain if has_norms else x
        turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag, x[..., 2 * pairs :]], -1)

    queries, keys, values = (rounded(terms.sum(0), dtype)[:, :, list(heads)].astype(float) for heads in layout)
    keys, values = prepared(keys, gains[1]), normalised(values) if normalise_values else values
    keys[np.isinf(values)], values[np.isinf(values)] = np.nan, 0
    expected = pages.astype(float)
    for place in [(0, 0), (0, 1), (1, 0)]:
        expected[ids[place], :, :, offsets[place]] = keys[place], values[place]

    options = {"layout": layout, "dtype": pages.dtype, "epsilon": 0.5, "normalise_values": normalise_values}
    arrays = (ids, offsets), (np.cos(angles), np.sin(angles)), tuple(gains) if has_norms else (None, None)
    run = jax.jit(functools.partial(kernel(backend, "norm_rope_write"), **options))
    actual_queries, written = run(terms, in_layout(backend, pages), *arrays)
    tolerance = dict.fromkeys(["atol", "rtol"], 1e-5 if dtype == "f4" else 1.5e-2)
    np.testing.assert_allclose(np.asarray(written, float), in_layout(backend, expected), **tolerance)
    if layout.queries:
        np.testing.assert_allclose(np.asarray(actual_queries, float), prepared(queries, gains[0]), **tolerance)
    else:
        assert actual_queries is None


@pytest.mark.parametrize("quantised", [False, True])
def test_the_terms_of_a_split_projection_add_up_to_the_product(quantised):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(5, 24)).astype("f4"), rng.normal(size=(7, 24)).astype("f4")
    weight = Int8(*quantise(weight)) if quantised else weight
    terms = split_matmul(x, weight, 4)
    np.testing.assert_allclose(terms.sum(0), XLA.matmul(x, weight, 7), atol=1e-5)
    np.testing.assert_allclose(terms[0], XLA.matmul(x * (np.arange(24) < 6), weight, 7), atol=1e-5)


@each("pallas-mosaic")
@pytest.mark.parametrize(("size", "has_gain"), [(128, False), (2688, True)])
def test_the_mosaic_norm_matches_numpy(backend, size, has_gain):
    rng = np.random.default_rng(0)
    x, gain = rounded(rng.normal(size=(2, 3, size)), "bfloat16"), rng.normal(size=size).astype("f4")
    actual = kernel(backend, "normalise")(x, 0.5, gain if has_gain else None)
    expected = x.astype(float) / np.sqrt(np.mean(x.astype(float) ** 2, -1, keepdims=True) + 0.5)
    assert actual.dtype == x.dtype
    np.testing.assert_allclose(np.asarray(actual, float), expected * (gain if has_gain else 1), rtol=5e-3)
