"""Tests the self-check that `kernels="auto"` runs on a GPU. Pallas's interpreter stands in for the GPU."""

import sys

import jax
import pytest

import jaxspec
from jaxspec.errors import JaxspecWarning, KernelError
from jaxspec.ops import kernels, self_check
from jaxspec.ops.kernels import XLA, choose_kernels
from jaxspec.ops.pallas_backends import OPERATIONS_OF
from jaxspec.pallas_kernels.triton import expert_matmul, local_argmax, paged_attention
from tests.support import tiny

MODULES = {"paged_attention": paged_attention, "local_argmax": local_argmax, "expert_matmul": expert_matmul}


def simulate_new_process():
    self_check.run.cache_clear()
    kernels._pallas_kernels.cache_clear()


@pytest.fixture(autouse=True)
def _unchecked_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(kernels, "_generation", lambda device: 8)
    simulate_new_process()
    yield
    simulate_new_process()


@pytest.fixture
def comparisons(monkeypatch):
    """Replaces the comparison with a list of the cases that it was asked for."""
    cases = []
    monkeypatch.setattr(self_check, "compare", lambda case, *args: cases.append(case))
    return cases


def auto_backends():
    return dict(zip(kernels.OPERATIONS, choose_kernels("auto", jax.devices()[0]).names, strict=True))


def test_correct_kernels_pass_the_self_check():
    assert auto_backends() == {"matmul": "xla"} | dict.fromkeys(MODULES, "pallas-interpret")


def test_the_check_runs_once_for_each_version_of_jax(comparisons, monkeypatch):
    first = choose_kernels("auto", jax.devices()[0])
    assert choose_kernels("auto", jax.devices()[0]) is first
    simulate_new_process()
    auto_backends()
    assert len(comparisons) == 3 * 2
    simulate_new_process()
    monkeypatch.setattr(jax, "__version__", "9.9")
    auto_backends()
    assert len(comparisons) == 2 * 3 * 2


def test_a_kernel_that_fails_on_another_host_is_not_used_on_this_one(comparisons):
    other_host = iter([1] * len(OPERATIONS_OF["mosaic"]) + [1, 0, 1])
    chosen = choose_kernels("auto", jax.devices()[0], lambda passed: min(passed, next(other_host)))
    assert chosen.names == ("xla", "pallas-interpret", "xla", "pallas-interpret")


def ignores_the_causal_mask(*arrays, interpret, **options):
    return XLA.paged_attention(*arrays, **options | {"causal": False})


def ignores_the_temperature(x, weight, temperatures, *arrays, interpret, **options):
    return XLA.local_argmax(x, weight, 0 * temperatures, *arrays, **options)


def gives_a_nan(*arrays, interpret, **options):
    return XLA.expert_matmul(*arrays, **options).at[-1, -1].set(float("nan"))


def does_not_compile(*arrays, **options):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: shared memory")


@pytest.mark.parametrize(
    ("operation", "broken_kernel", "cause"),
    [
        ("paged_attention", ignores_the_causal_mask, "differs"),
        ("local_argmax", ignores_the_temperature, "differs"),
        ("expert_matmul", gives_a_nan, "differs .* by nan"),
        ("local_argmax", does_not_compile, "shared memory"),
    ],
)
def test_a_wrong_kernel_is_replaced_by_xla_in_every_process(monkeypatch, operation, broken_kernel, cause):
    compare, case = self_check.compare, self_check.CASES[operation]
    monkeypatch.setattr(self_check, "compare", lambda *args: compare(*args) if args[0] is case else 0)
    monkeypatch.setattr(MODULES[operation], operation, broken_kernel)
    for _ in range(2):
        with pytest.warns(JaxspecWarning, match=f"{operation} failed its self-check.*{cause}") as warnings:
            chosen = auto_backends()
        assert len(warnings) == 1
        assert {name for name, backend in chosen.items() if backend == "xla"} == {"matmul", operation}
        simulate_new_process()


def test_an_engine_with_a_wrong_kernel_gives_the_right_tokens(monkeypatch, engine, target):
    monkeypatch.setattr(paged_attention, "paged_attention", ignores_the_causal_mask)
    with pytest.warns(JaxspecWarning, match="paged_attention"):
        out = jaxspec.generate(target, tiny.prompt(9), draft=None, max_tokens=9, chunk_tokens=16)
    tiny.assert_same(out, engine(kernels="cpu").generate(tiny.prompt(9), max_tokens=9))


def test_without_the_triton_backend_auto_falls_back_to_xla_and_pallas_raises(comparisons, monkeypatch):
    auto_backends()  # Even a recorded success must not hide a kernel that no longer imports.
    simulate_new_process()
    monkeypatch.setitem(sys.modules, "jaxspec.pallas_kernels.triton.backend", None)
    for module in MODULES.values():
        monkeypatch.delitem(sys.modules, module.__name__)
    with pytest.warns(JaxspecWarning, match="do not import"):
        assert set(auto_backends().values()) == {"xla"}
    with pytest.raises(KernelError, match="do not import"):
        choose_kernels("pallas", jax.devices()[0])
