"""Compares every implementation of the matmuls, the argmax and the row operations with float64 NumPy."""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from jaxspec.cpu_kernels.library import usable_instruction_sets
from jaxspec.numerics import noise
from jaxspec.numerics.quantization import Int8, quantise
from jaxspec.ops import pallas_backends
from jaxspec.ops.kernels import OPERATIONS, XLA, cpu_kernels
from jaxspec.pallas_kernels.mosaic.local_argmax import _log1p

ON_GPU = jax.default_backend() == "gpu"
# The GPU check runs from a bare checkout, where the CPU kernels are not built.
WITHOUT_NATIVE = ON_GPU or os.environ.get("JAXSPEC_TEST_WITHOUT_CPU_KERNELS")
NATIVE = [] if WITHOUT_NATIVE else [cpu_kernels(name) for name in usable_instruction_sets()]
SEEDS = st.integers(0, 2**32 - 1)


def only(backend):
    """Returns a Pallas backend's own kernels, with no fallback."""

    def run(operation, *args, **options):
        if backend not in pallas_backends.installed():
            pytest.skip(f"JAX {jax.__version__} cannot run the {backend} kernels")
        kernel = pallas_backends.load(backend, operation, interpret=not ON_GPU)
        assert kernel.serves(*args, **options)
        return kernel.run(*args, **options)

    functions = {operation: functools.partial(run, operation) for operation in ("local_argmax", "expert_matmul")}
    return dataclasses.replace(XLA, names=(f"pallas-{backend}",) * len(OPERATIONS), **functions)


PALLAS = TRITON, MOSAIC = only("triton"), only("mosaic")


def each(*kernels, slow=None):
    """Runs a test with each of these kernels. CI skips `slow`, and the CPU builds that an engine would not choose."""
    marked = [pytest.param(one, marks=[pytest.mark.exhaustive] * (one in [*NATIVE[:-1], slow])) for one in kernels]
    return pytest.mark.parametrize("kernels", marked, ids=lambda one: one.names[1])


def rounded(array, dtype):
    return np.asarray(array).astype(jnp.dtype(dtype))


def served(kernels, inputs, weight_dtype):
    """Returns the nearest input size, activations' dtype and weights' dtype that these kernels serve."""
    if kernels is MOSAIC:
        return 8 * -(-inputs // 8), "bfloat16", "bfloat16"
    return inputs, "f4", weight_dtype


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


@each(XLA, *PALLAS, *NATIVE, slow=MOSAIC)
@settings(max_examples=15)
@given(SEEDS, st.integers(1, 70), st.integers(1, 12), st.integers(1, 150), st.integers(1, 70), st.booleans())
def test_expert_matmul(kernels, seed, rows, count, outputs, inputs, half):
    inputs, dtype, weight_dtype = served(kernels, inputs, "bfloat16" if half else "f4")
    x, stack, experts = expert_case(seed, rows, count, outputs, inputs, weight_dtype)
    check_expert_matmul(kernels, rounded(x, dtype), stack, experts)
    check_expert_matmul(kernels, rounded(x, dtype), stack, np.full_like(experts, -1))


@each(*PALLAS)
@pytest.mark.parametrize(("rows", "outputs", "inputs", "dtype"), [(8, 136, 384, "f2"), (300, 100, 328, "bfloat16")])
def test_expert_matmul_in_16_bits(kernels, rows, outputs, inputs, dtype):
    """The inputs span more blocks than a pipeline has stages, so its buffers are reused."""
    x, stack, experts = expert_case(0, rows, 6, outputs, inputs, dtype)
    check_expert_matmul(kernels, rounded(x, dtype), stack, experts)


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


@each(XLA, *PALLAS, *NATIVE)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 333, 48), (17, 72, 317)])
def test_each_operation_matches_numpy_with_int8_weights(kernels, rows, outputs, inputs):
    rng, (inputs, dtype, _) = np.random.default_rng(0), served(kernels, inputs, "int8")
    x, original = rounded(rng.normal(size=(rows, inputs)), dtype), rng.normal(size=(3, outputs, inputs)).astype("f4")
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


@each(XLA, *PALLAS, *NATIVE, slow=MOSAIC)
@settings(max_examples=20)
@given(SEEDS, st.integers(1, 20), st.integers(2, 700), st.sampled_from([8, 48, 100]), *[st.booleans()] * 3)
def test_local_argmax(kernels, seed, rows, outputs, hidden, capped, mapped, half):
    rng = np.random.default_rng(seed)
    hidden, dtype, weight_dtype = served(kernels, hidden, "bfloat16" if half else "f4")
    x = rounded(rng.normal(size=(rows, hidden)) * (rng.random((rows, 1)) < 0.9), dtype)
    weight = rounded(rng.normal(size=(outputs, hidden)) * hidden**-0.5, weight_dtype)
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


@each(*PALLAS)
@pytest.mark.parametrize(("rows", "hidden", "is_reduced"), [(5, 576, False), (70, 200, True)])
def test_local_argmax_matches_xla_in_bfloat16(kernels, rows, hidden, is_reduced):
    rng = np.random.default_rng(0)
    x, weight = (rounded(rng.normal(size=(count, hidden)), "bfloat16") for count in (rows, 328))
    sampling = np.full(rows, 5, "f4"), rng.integers(0, 2**32, (rows, 2), np.uint32)
    options = {"token_ids": rng.permutation(900)[:328].astype("i4"), "vocab_size": 800, "soft_cap": 20.0}
    options = options if is_reduced else {}
    actual, expected = (local_argmax(one, x, weight, *sampling, **options) for one in (kernels, XLA))
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-5)


def test_the_noise_of_the_mosaic_kernel_is_that_of_xla_up_to_rounding():
    key, ids = np.uint32([7, 8]), np.arange(2**20)
    np.testing.assert_allclose(noise.gumbel(*key, ids, log1p=_log1p), noise.gumbel(*key, ids), atol=1e-6, rtol=2e-7)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "inputs"), [("f4", "f4", 64), ("bfloat16", "f2", 64), ("f2", "f2", 36), ("f2", "i1", 40)]
)
def test_mosaic_declines_float32_mixed_types_and_unaligned_rows(dtype, weight_dtype, inputs):
    x, weight = np.zeros((1, inputs), jnp.dtype(dtype)), np.zeros((8, inputs), weight_dtype)
    assert not pallas_backends.load("mosaic", "local_argmax", True).serves(x, weight, None, None, vocab_size=8)
    assert not pallas_backends.load("mosaic", "expert_matmul", True).serves(x, weight[None], None, outputs=8)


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
    _, dtype, weight_dtype = served(kernels, 16, "f4")
    weight = rounded(np.pad(logits[:, None], ((0, 0), (0, 15))), weight_dtype)
    (winner,), (score,) = local_argmax(kernels, rounded(np.eye(1, 16), dtype), weight, **options)
    return winner, score


@each(XLA, *PALLAS, *NATIVE)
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
