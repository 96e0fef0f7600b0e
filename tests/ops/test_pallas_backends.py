"""Tests which backend runs an operation, by card, JAX version, dtype and the outcome of the self-check."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest

from jaxspec.errors import JaxspecWarning
from jaxspec.numerics.quantization import quantise
from jaxspec.ops import kernels, pallas_backends, self_check
from jaxspec.ops.kernels import XLA, choose_kernels


def card(compute_capability):
    return mock.Mock(platform="gpu", compute_capability=compute_capability, device_kind="a card")


@pytest.fixture
def backend_of(monkeypatch):
    """Replaces each kernel with its backend's name. The result says which backend multiplies rows of a dtype."""
    load = pallas_backends.load

    def load_name(backend, operation, interpret):
        serves = load(backend, operation, interpret).serves if backend == "mosaic" else lambda *args: True
        return pallas_backends.Kernel(lambda *args: backend, serves)

    def multiply(chosen, dtype):
        x, stack = jax.numpy.ones((1, 64), dtype), jax.numpy.ones((1, 8, 64), dtype)
        result = chosen.expert_matmul(x, stack, np.zeros(1, np.int32), 8)
        return result if isinstance(result, str) else "xla"

    monkeypatch.setattr(pallas_backends, "load", load_name)
    monkeypatch.setattr(self_check, "run", lambda *args: None)
    kernels._pallas_kernels.cache_clear()
    yield multiply
    kernels._pallas_kernels.cache_clear()


@pytest.mark.parametrize("choice", ["auto", "pallas"])
@pytest.mark.parametrize(
    ("installed", "capability", "dtype", "expected", "warning"),
    [
        (("mosaic", "triton"), "9.0", "bfloat16", "mosaic", None),
        (("mosaic", "triton"), "9.0", "float32", "triton", None),
        (("mosaic", "triton"), "8.9", "bfloat16", "triton", None),
        (("mosaic", "triton"), "10.0", "bfloat16", "triton", None),
        (("triton",), "9.0", "bfloat16", "triton", None),
        (("mosaic",), "9.0", "float16", "mosaic", None),
        (("mosaic",), "9.0", "float32", "xla", "XLA runs expert_matmul.*float32"),
        (("mosaic",), "8.0", "bfloat16", "xla", "need the Triton backend"),
    ],
)
def test_a_call_goes_to_the_best_backend_that_serves_it(
    monkeypatch, backend_of, choice, installed, capability, dtype, expected, warning
):
    monkeypatch.setattr(pallas_backends, "installed", lambda: installed)
    with pytest.warns(JaxspecWarning, match=warning) if warning else contextlib.nullcontext():
        chosen = choose_kernels(choice, card(capability))
        assert backend_of(chosen, dtype) == expected
    has_kernels = "triton" in installed or capability == "9.0"
    assert chosen.names[-1] == ("pallas" if has_kernels else "xla")
    assert chosen.unroll_loops


@pytest.mark.parametrize(("broken", "expected"), [({"mosaic"}, "triton"), ({"mosaic", "triton"}, "xla")])
def test_a_kernel_that_fails_its_self_check_gives_way_to_the_next(monkeypatch, backend_of, broken, expected):
    def check(backend, operation, *args):
        return "it is wrong" if backend in broken and operation == "expert_matmul" else None

    monkeypatch.setattr(pallas_backends, "installed", lambda: ("mosaic", "triton"))
    monkeypatch.setattr(self_check, "run", check)
    with pytest.warns(JaxspecWarning, match="kernel expert_matmul failed its self-check.*it is wrong") as warnings:
        chosen = choose_kernels("auto", card("9.0"))
    assert len(warnings) == len(broken)
    assert backend_of(chosen, "bfloat16") == expected
    assert chosen.names == ("xla", "pallas", "pallas", "xla" if expected == "xla" else "pallas")


def test_a_trimmed_head_is_multiplied_by_a_kernel_and_a_padded_one_by_xla():
    rng, chosen = np.random.default_rng(0), kernels.pallas_kernels(interpret=True)
    x, head = rng.normal(size=(3, 64)).astype(jax.numpy.bfloat16), quantise(rng.normal(size=(400, 64)))
    multiply = jax.jit(chosen.matmul, static_argnums=2)
    assert ["expert_matmul" in str(multiply.trace(x, head, size).jaxpr) for size in (128, 390)] == [True, False]
    np.testing.assert_allclose(multiply(x, head, 128), XLA.matmul(x, head, 128), atol=1e-4)


@pytest.mark.skipif("mosaic" not in pallas_backends.installed(), reason="this JAX is too old for these kernels")
@pytest.mark.parametrize("operation", pallas_backends.OPERATIONS_OF["mosaic"])
def test_each_mosaic_kernel_passes_its_self_check(monkeypatch, tmp_path, operation):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert self_check.run("mosaic", operation, getattr(XLA, operation), jax.devices("cpu")[0]) is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", pallas_backends.installed())
@pytest.mark.parametrize("option", self_check.OPTION_CASES["paged_attention"])
def test_each_option_of_attention_passes_its_self_check(monkeypatch, tmp_path, backend, option):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert self_check.run(backend, "paged_attention", XLA.paged_attention, jax.devices("cpu")[0], option) is None
