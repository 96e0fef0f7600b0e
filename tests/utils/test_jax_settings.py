"""JAX's strict settings, which users switch on for their own code, change nothing in jaxspec."""

import contextlib

import jax
import pytest

import jaxspec
from tests.support import tiny


@contextlib.contextmanager
def strict():
    jax.clear_caches()  # A program that is already traced would hide a fault.
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.transfer_guard("disallow"):
        yield


@pytest.mark.parametrize("name", ["model", pytest.param("speech", marks=pytest.mark.exhaustive)])
def test_generation_and_conversion(pair, tmp_path, name):
    def run():
        return pair(name).engine(**tiny.USUAL).generate(tiny.prompt(9), max_tokens=9, seed=1, top_k=4, logprobs=1)

    with strict():
        out = run()
        jaxspec.convert_checkpoint(pair(name).target, tmp_path / "converted")
    tiny.assert_same(out, run())


@pytest.mark.exhaustive
def test_the_tools(target, draft, tmp_path):
    with strict():
        assert jaxspec.benchmark(target, [[1, 2]], draft=draft, max_tokens=9, **tiny.USUAL).equal_outputs == 1
        assert jaxspec.convert_checkpoint(target, tmp_path / "converted", verify=True).verified < 1e-3
        data = [tiny.prompt(90, seed) for seed in range(40)]
        assert jaxspec.train_head(target, tmp_path / "head", data=data, steps=1).curve
