"""Tests the self-check that `kernels="auto"` runs on a GPU. Pallas's interpreter stands in for the GPU."""

import sys

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec.errors import JaxspecWarning, KernelError
from jaxspec.ops import kernels, pallas_backends, self_check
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


def ignores_the_sinks(*arrays, interpret, **options):
    return XLA.paged_attention(*arrays, **options | {"sinks": None})


def scores_only_the_value(queries, *arrays, interpret, **options):
    if value_dim := options.get("value_dim"):
        queries = queries.at[..., value_dim:].set(0)
    return XLA.paged_attention(queries, *arrays, **options)


def checked_attention():
    """Returns Triton's attention as `kernels="auto"` has it. A call that it declines gives None."""
    kernel = pallas_backends.load("triton", "paged_attention", interpret=True)
    kernel = self_check.checking_options(kernel, "triton", "paged_attention", XLA.paged_attention, jax.devices()[0])
    return pallas_backends.first_that_serves([kernel], otherwise=lambda *args, **options: None)


def trace(attend, **options):
    pages = np.zeros((1, 1 if "value_dim" in options else 2, 1, 16, 24), "f4")
    arrays = np.zeros((1, 1, 2, 24), "f4"), pages, np.int32([[0]]), np.int32([0]), np.int32([1])
    return jax.eval_shape(lambda *arrays: attend(*arrays, scale=1.0, **options), *arrays)


OPTIONS = {"sinks": np.zeros(2, "f4"), "value_dim": 16}


def test_an_option_is_checked_once_when_a_call_first_uses_it(comparisons):
    trace(checked_attention(), sinks=None)
    assert comparisons == []
    for _ in range(2):
        assert trace(checked_attention(), value_dim=16) is not None
        simulate_new_process()
    assert comparisons == [self_check.OPTION_CASES["paged_attention"]["value_dim"]] * 2


@pytest.mark.parametrize(
    ("option", "broken_kernel"), [("sinks", ignores_the_sinks), ("value_dim", scores_only_the_value)]
)
def test_a_kernel_with_a_wrong_option_declines_only_the_calls_that_use_it(monkeypatch, option, broken_kernel):
    monkeypatch.setattr(paged_attention, "paged_attention", broken_kernel)
    attend = checked_attention()
    with pytest.warns(JaxspecWarning, match=f"failed its self-check with {option}.*differs") as warnings:
        assert [trace(attend, **{option: OPTIONS[option]}) for _ in range(2)] == [None, None]
    assert len(warnings) == 1
    assert trace(attend) is not None


def test_auto_gives_a_wrong_option_to_xla_and_pallas_checks_nothing(comparisons, monkeypatch):
    trace(choose_kernels("pallas", jax.devices()[0]).paged_attention, value_dim=16)
    assert comparisons == []
    chosen = choose_kernels("auto", jax.devices()[0])
    monkeypatch.setattr(self_check, "compare", does_not_compile)
    with pytest.warns(JaxspecWarning, match="failed its self-check with value_dim"):
        assert trace(chosen.paged_attention, value_dim=16).shape == (1, 1, 2, 16)


def test_several_hosts_check_the_options_at_start_up(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(paged_attention, "paged_attention", ignores_the_sinks)
    assert "differs" in self_check.run("triton", "paged_attention", XLA.paged_attention, jax.devices()[0])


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
