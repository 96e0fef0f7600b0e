"""The self-check of `kernels="auto"` on a GPU. Here the interpreter stands in for the card."""

import sys

import jax
import pytest

import jaxspec
from jaxspec.errors import JaxspecWarning, KernelError
from jaxspec.ops import kernels, self_check
from jaxspec.ops.kernels import XLA, choose_kernels
from jaxspec.pallas_kernels import expert_matmul, local_argmax, paged_attention
from tests.support import tiny

MODULES = {"paged_attention": paged_attention, "local_argmax": local_argmax, "expert_matmul": expert_matmul}


def start_a_new_process():
    kernels._find_fault.cache_clear()
    kernels.pallas_kernels.cache_clear()


@pytest.fixture(autouse=True)
def _a_new_card(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(kernels, "_runs_triton", lambda device: True)
    start_a_new_process()
    yield
    start_a_new_process()


@pytest.fixture
def comparisons(monkeypatch):
    """Replaces the comparison with a list of the cases that it was asked for."""
    cases = []
    monkeypatch.setattr(self_check, "compare", lambda case, *args: cases.append(case))
    return cases


def auto():
    return dict(zip(kernels.OPERATIONS, choose_kernels("auto", jax.devices()[0]).names, strict=True))


def test_sound_kernels_pass():
    assert auto() == {"matmul": "xla"} | dict.fromkeys(MODULES, "pallas-interpret")


def test_the_check_runs_once_for_each_version_of_jax(comparisons, monkeypatch):
    first = choose_kernels("auto", jax.devices()[0])
    assert choose_kernels("auto", jax.devices()[0]) is first
    start_a_new_process()
    auto()
    assert len(comparisons) == 3 * 2
    start_a_new_process()
    monkeypatch.setattr(jax, "__version__", "9.9")
    auto()
    assert len(comparisons) == 2 * 3 * 2


def sees_the_future(*arrays, interpret, **options):
    return XLA.paged_attention(*arrays, **options | {"causal": False})


def forgets_the_noise(x, weight, temperatures, *arrays, interpret, **options):
    return XLA.local_argmax(x, weight, 0 * temperatures, *arrays, **options)


def gives_a_nan(*arrays, interpret, **options):
    return XLA.expert_matmul(*arrays, **options).at[-1, -1].set(float("nan"))


def does_not_compile(*arrays, **options):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: shared memory")


@pytest.mark.parametrize(
    ("operation", "planted", "cause"),
    [
        ("paged_attention", sees_the_future, "differs"),
        ("local_argmax", forgets_the_noise, "differs"),
        ("expert_matmul", gives_a_nan, "differs .* by nan"),
        ("local_argmax", does_not_compile, "shared memory"),
    ],
)
def test_a_wrong_kernel_is_replaced_by_xla_in_every_process(monkeypatch, operation, planted, cause):
    compare, case = self_check.compare, self_check.CASES[operation]
    monkeypatch.setattr(self_check, "compare", lambda *args: compare(*args) if args[0] is case else 0)
    monkeypatch.setattr(MODULES[operation], operation, planted)
    for _ in range(2):
        with pytest.warns(JaxspecWarning, match=f"{operation} failed its self-check.*{cause}") as warnings:
            chosen = auto()
        assert len(warnings) == 1
        assert {name for name, backend in chosen.items() if backend == "xla"} == {"matmul", operation}
        start_a_new_process()


def test_an_engine_with_a_wrong_kernel_gives_the_right_tokens(monkeypatch, engine, target):
    monkeypatch.setattr(paged_attention, "paged_attention", sees_the_future)
    with pytest.warns(JaxspecWarning, match="paged_attention"):
        out = jaxspec.generate(target, tiny.prompt(9), draft=None, max_tokens=9, chunk_tokens=16)
    tiny.assert_same(out, engine(kernels="cpu").generate(tiny.prompt(9), max_tokens=9))


def test_a_jax_without_the_triton_backend(comparisons, monkeypatch):
    auto()  # Even a recorded pass must not hide a kernel that no longer imports.
    start_a_new_process()
    monkeypatch.setitem(sys.modules, "jaxspec.pallas_kernels.backend", None)
    for module in MODULES.values():
        monkeypatch.delitem(sys.modules, module.__name__)
    with pytest.warns(JaxspecWarning, match="do not import"):
        assert set(auto().values()) == {"xla"}
    with pytest.raises(KernelError, match="do not import"):
        choose_kernels("pallas", jax.devices()[0])
