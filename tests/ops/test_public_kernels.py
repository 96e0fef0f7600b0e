"""Calls `jaxspec.kernels` as a user does, and compares the results with float64 NumPy."""

import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxspec import kernels
from jaxspec.errors import JaxspecWarning, KernelError, OptionError
from jaxspec.ops import kernels as engine_kernels
from jaxspec.ops import pallas_backends, self_check

TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
each_choice = pytest.mark.parametrize("choice", ["xla", "pallas-interpret"])


@pytest.fixture(autouse=True)
def _on_a_cpu():
    with jax.default_device("cpu"):
        yield


def normal(seed, dtype, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype))


def wide(array):
    return np.asarray(array).astype(np.float64)


def weights_of(form, dtype, *shape):
    """Returns the weights, their scales if they are int8, and the numbers that they stand for."""
    if form == "plain":
        return (weights := normal(1, dtype, *shape)), None, wide(weights)
    rng = np.random.default_rng(1)
    values, scales = rng.integers(-127, 128, shape, np.int8), rng.uniform(0.005, 0.02, shape[:-1])
    return values, scales, values * scales[..., None]


def dense_attention(queries, keys, values, start, scale=None, window=None, causal=True):
    """Attends from one sequence's queries [count, heads, dim] to its keys and values [length, kv_heads, dim]."""
    keys, values = (np.repeat(wide(one), queries.shape[1] // one.shape[1], axis=1) for one in (keys, values))
    scores = np.einsum("qhd,khd->hqk", wide(queries), keys) * (scale or keys.shape[-1] ** -0.5)
    distances = start + np.arange(len(queries))[:, None] - np.arange(len(keys))
    visible = ((distances >= 0) | (not causal)) & (distances < (window or np.inf))
    return np.einsum("hqk,khd->qhd", special.softmax(np.where(visible, scores, -np.inf), axis=-1), values)


@each_choice
@pytest.mark.parametrize(
    ("dtype", "dim", "page_size", "options"),
    [
        ("float32", 7, 5, {}),
        ("float16", 24, 1, {"window": 9, "causal": False, "scale": 0.4}),
        ("bfloat16", 64, 8, {}),  # Mosaic GPU serves this one.
    ],
)
def test_attention_reads_what_was_written(choice, dtype, dim, page_size, options):
    starts, counts = np.array([0, 261, 13]), np.array([3, 2, 0])
    ends, table_width = starts + counts, -(-263 // page_size)
    table = np.random.default_rng(0).permutation(3 * table_width).reshape(3, -1)
    table[np.arange(table_width) * page_size >= ends[:, None]] = -1
    (keys, values), queries = normal(1, dtype, 2, 3, 263, 2, dim), normal(2, dtype, 3, 3, 6, dim)
    pages = np.full((table.size, 2, 2, page_size, dim), np.nan, jnp.dtype(dtype))

    pages = kernels.write_pages(keys, values, pages, table, [0, 0, 0], ends)
    attend = jax.jit(functools.partial(kernels.paged_attention, kernels=choice, **options))
    actual = attend(queries, pages, table, starts, counts)

    expected = np.zeros(queries.shape)
    for row, (start, count, end) in enumerate(zip(starts, counts, ends, strict=True)):
        expected[row, :count] = dense_attention(
            queries[row, :count], keys[row, :end], values[row, :end], start, **options
        )
    assert actual.dtype == queries.dtype
    np.testing.assert_allclose(wide(actual), expected, atol=TOLERANCES[dtype])


@each_choice
def test_attention_limits_page_ids_to_the_cache_and_counts_to_the_width(choice):
    queries, pages = normal(0, "float32", 1, 2, 1, 3), normal(1, "float32", 3, 2, 1, 4, 3)
    actual = kernels.paged_attention(queries, pages, [[-1, 99]], [4], [4], causal=False, kernels=choice)
    keys, values = np.concatenate([pages[0], pages[2]], axis=2).swapaxes(1, 2)[:, :6]
    np.testing.assert_allclose(actual[0], dense_attention(queries[0], keys, values, 4, causal=False), atol=1e-5)


def test_a_write_drops_padding_and_tokens_that_have_no_page():
    (keys, values), pages = normal(0, "float32", 2, 4, 4, 2, 5), normal(1, "float32", 7, 2, 2, 3, 5)
    table, starts, counts = [[4, 1], [0, -1], [2, 7], [5, 3]], [4, 1, -2, 2], [4, 4, 4, 2]
    expected = pages.copy()
    stored = {
        0: [(0, 1, 1), (1, 1, 2)],
        1: [(0, 0, 1), (1, 0, 2)],
        2: [(2, 2, 0), (3, 2, 1)],
        3: [(0, 5, 2), (1, 3, 0)],
    }
    for row, places in stored.items():
        for token, page, offset in places:
            expected[page, :, :, offset] = keys[row, token], values[row, token]
    np.testing.assert_array_equal(kernels.write_pages(keys, values, pages, table, starts, counts), expected)


@each_choice
@pytest.mark.parametrize(
    ("dtype", "inputs", "form", "options"),
    [
        ("float32", 19, "plain", {}),
        ("bfloat16", 72, "plain", {"vocab_size": 70, "soft_cap": 30}),
        ("float16", 48, "int8", {}),
    ],
)
def test_local_argmax_is_greedy_by_default(choice, dtype, inputs, form, options):
    x, (weights, scales, numbers) = normal(0, dtype, 11, inputs), weights_of(form, dtype, 131, inputs)
    ids, scores = jax.jit(functools.partial(kernels.local_argmax, kernels=choice, **options))(x, weights, scales=scales)
    logits = (wide(x) @ numbers.T)[:, : options.get("vocab_size")]
    if cap := options.get("soft_cap"):
        logits = cap * np.tanh(logits / cap)
    np.testing.assert_array_equal(ids, logits.argmax(axis=1))
    np.testing.assert_allclose(scores, logits.max(axis=1), atol=1e-3)


def test_split_keys_sample_the_softmax():
    rows, logits = 20_000, np.array([0.3, -1, 1.2, 0, 0.7], np.float32)
    keys = jax.random.split(jax.random.key(0), rows)
    ids, _ = kernels.local_argmax(np.ones((rows, 1)), logits[:, None], temperature=0.6, keys=keys)
    assert stats.chisquare(np.bincount(ids), rows * special.softmax(wide(logits) / 0.6)).pvalue > 1e-3


def test_each_row_has_its_own_temperature_and_key():
    x, weights = normal(0, "bfloat16", 9, 8), normal(1, "bfloat16", 131, 8)
    keys, temperature = jax.random.split(jax.random.key(0), 9), np.array([0, -50, 0, 50, 50, 50, 50, 50, 50])
    choose = functools.partial(kernels.local_argmax, weights=weights)
    ids, _ = jax.jit(functools.partial(choose, kernels="pallas-interpret"))(x, temperature=temperature, keys=keys)
    np.testing.assert_array_equal(ids == (wide(x) @ wide(weights).T).argmax(axis=1), temperature <= 0)
    data = np.asarray(jax.random.key_data(keys))
    np.testing.assert_array_equal(choose(x[:2:-1], temperature=50, keys=data[:2:-1])[0], ids[:2:-1])


@each_choice
@pytest.mark.parametrize(
    ("dtype", "inputs", "form"), [("float32", 19, "plain"), ("bfloat16", 72, "plain"), ("float16", 48, "int8")]
)
def test_each_row_is_multiplied_by_its_expert_or_is_zero(choice, dtype, inputs, form):
    x, (weights, scales, numbers) = normal(0, dtype, 23, inputs), weights_of(form, dtype, 3, 67, inputs)
    ids = np.array([0, 3, -1, 2, -7, 99, *[0] * 17])
    actual = jax.jit(functools.partial(kernels.expert_matmul, kernels=choice))(x, weights, ids, scales=scales)
    expected = [numbers[one] @ row if 0 <= one < 3 else np.zeros(67) for one, row in zip(ids, wide(x), strict=True)]
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def small_arguments(name, dtype="float32"):
    cache = {"pages": normal(0, dtype, 4, 2, 2, 8, 64), "page_table": np.array([[3, 1]]), "starts": np.array([6])}
    x, keys = normal(1, dtype, 3, 16), np.arange(6, dtype=np.uint32).reshape(3, 2)
    return {
        "write_pages": {"keys": normal(2, dtype, 1, 3, 2, 64), "values": normal(3, dtype, 1, 3, 2, 64), **cache},
        "paged_attention": {"queries": normal(2, dtype, 1, 3, 4, 64), **cache},
        "local_argmax": {"x": x, "weights": normal(2, dtype, 5, 16), "temperature": np.ones(3), "keys": keys},
        "expert_matmul": {"x": x, "weights": normal(2, dtype, 2, 5, 16), "expert_ids": np.array([1, 0, 1])},
    }[name]


@pytest.mark.parametrize(("choice", "dtype"), [("auto", "float64"), ("pallas-interpret", "bfloat16")])
@pytest.mark.parametrize("name", kernels.__all__)
def test_the_callers_jax_settings_change_nothing(name, choice, dtype):
    function = functools.partial(getattr(kernels, name), **{} if name == "write_pages" else {"kernels": choice})
    arguments = small_arguments(name, dtype)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = jax.jit(function)(**arguments)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, function(**arguments))


def test_a_second_call_compiles_nothing(compilations):
    arguments = small_arguments("paged_attention")
    kernels.paged_attention(**arguments, window=3)
    assert compilations
    compilations.clear()
    kernels.paged_attention(**arguments, window=3)
    assert not compilations


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("write_pages", {"values": np.ones((1, 2, 2, 64))}, r"values must have shape .*width=3.*not \[1, 2, 2, 64\]"),
        ("write_pages", {"keys": np.ones((1, 3, 2, 64), np.float16)}, "keys must have dtype float32, not float16"),
        ("write_pages", {"pages": np.ones((4, 3, 2, 8, 64))}, r"pages must have shape \[pages, 2, "),
        ("write_pages", {"starts": [0.5]}, "starts must have an integer dtype"),
        ("paged_attention", {"queries": np.ones((1, 3, 3, 64))}, "queries must have a multiple of the 2 KV heads"),
        ("paged_attention", {"queries": np.ones((1, 0, 2, 64))}, "queries must not be empty"),
        ("paged_attention", {"page_table": [3, 1]}, "page_table must have shape"),
        ("paged_attention", {"page_table": [[3, 1], [2]]}, "page_table must be an array"),
        ("paged_attention", {"counts": [1, 1]}, "counts must have shape .*batch=1"),
        ("paged_attention", {"window": 0}, "window must be an integer from 1"),
        ("paged_attention", {"scale": np.nan}, "scale must be a number"),
        ("paged_attention", {"causal": "no"}, "causal must be True or False"),
        ("paged_attention", {"kernels": "cpu"}, "kernels must be one of"),
        ("local_argmax", {"weights": np.ones((16, 5))}, "weights must have shape .*inputs=16"),
        ("local_argmax", {"vocab_size": 6}, "vocab_size must be an integer from 1 to 5"),
        ("local_argmax", {"soft_cap": 0}, "soft_cap must be a number above 0"),
        ("local_argmax", {"keys": None}, "keys must be given"),
        ("local_argmax", {"keys": None, "temperature": 0.5}, "keys must be given"),
        ("local_argmax", {"keys": np.zeros(2, np.uint32)}, "keys must have shape .*rows=3"),
        ("local_argmax", {"keys": np.zeros((3, 2), np.int32)}, "keys must have dtype uint32"),
        ("local_argmax", {"temperature": -1}, "temperature must be a number from 0"),
        ("local_argmax", {"temperature": [1, 1]}, "temperature must have shape"),
        ("expert_matmul", {"x": np.ones((3, 16), int)}, "x must have dtype"),
        ("expert_matmul", {"weights": np.ones((2, 5, 16), np.int8)}, "scales must be given"),
        ("expert_matmul", {"scales": np.ones((2, 5))}, "scales must be given for int8 weights and no others"),
        ("expert_matmul", {"weights": np.ones((2, 5, 16), np.int8), "scales": np.ones(5)}, "scales must have shape"),
        ("expert_matmul", {"expert_ids": [0]}, "expert_ids must have shape"),
    ],
)
def test_a_wrong_argument_is_named(name, change, message):
    with pytest.raises(OptionError, match=f"^{message}"):
        getattr(kernels, name)(**small_arguments(name) | change)


def test_a_traced_option_is_named():
    with pytest.raises(OptionError, match=r"^window must be known at compile time"):
        jax.jit(kernels.paged_attention)(**small_arguments("paged_attention"), window=4)


@dataclasses.dataclass(frozen=True)
class Card:
    compute_capability: str
    platform: str = "gpu"
    device_kind: str = "a card"


@pytest.fixture
def use_card(monkeypatch):
    """The result makes a stand-in for a GPU the default device. Its kernels can be traced, but not run."""
    yield lambda capability: monkeypatch.setattr(kernels, "_default_device", lambda: Card(capability))
    for cached in kernels._kernel_on, kernels._checked_kernels, engine_kernels._pallas_kernels:
        cached.cache_clear()


def traced(name, **options):
    return str(jax.make_jaxpr(functools.partial(getattr(kernels, name), **options))(**small_arguments(name)))


@pytest.mark.parametrize("name", ["paged_attention", "local_argmax", "expert_matmul"])
def test_pallas_runs_a_kernel_or_raises(name, use_card):
    assert "pallas_call" in traced(name, kernels="pallas-interpret")
    assert "pallas_call" not in traced(name)
    assert "ffi_call" not in traced(name)
    with pytest.raises(KernelError, match="need an NVIDIA GPU"):
        traced(name, kernels="pallas")
    use_card("8.0")
    assert "pallas_call" in traced(name, kernels="pallas")


def test_a_head_too_large_for_the_kernels_is_refused_or_goes_to_xla(use_card, monkeypatch):
    queries, pages = normal(0, "float32", 1, 1, 1, 1030), normal(1, "float32", 1, 2, 1, 4, 1030)
    attend = functools.partial(kernels.paged_attention, queries, pages, [[0]], [3])
    use_card("8.0")
    for choice in "pallas", "pallas-interpret":
        with pytest.raises(KernelError, match=r"No Pallas kernel serves paged_attention for float32 \[1, 1, 1, 1030\]"):
            attend(kernels=choice)
    monkeypatch.setattr(self_check, "run", lambda *args: None)
    np.testing.assert_allclose(attend()[0], dense_attention(queries[0], *pages[0].swapaxes(1, 2), 3), atol=1e-4)


def test_the_self_check_runs_once_and_outside_the_callers_trace(use_card, monkeypatch):
    checked = []

    def check(backend, operation, *args):
        checked.append(operation)
        assert float(jnp.ones(2).sum()) == 2  # This raises under a trace, as the real comparison would.
        return "it is wrong" if operation == "local_argmax" else None

    monkeypatch.setattr(self_check, "run", check)
    use_card("8.0")
    with pytest.warns(JaxspecWarning, match="local_argmax failed its self-check"):
        assert "pallas_call" in traced("expert_matmul")
    assert "pallas_call" in traced("paged_attention")
    assert "pallas_call" not in traced("local_argmax")
    assert checked == list(pallas_backends.OPERATIONS_OF["triton"])


def test_importing_the_module_does_not_import_pallas():
    code = "import sys, jaxspec.kernels; sys.exit('jax.experimental.pallas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
