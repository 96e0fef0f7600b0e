"""Default pools and batch sizes, and engines that share a process."""

import gc
import itertools
import weakref
from argparse import Namespace

import jax
import jax.numpy as jnp
import psutil
import pytest

import jaxspec
from benchmarks import shapes
from benchmarks.gpu.compiler import abstract
from jaxspec import JaxspecError
from jaxspec.config import PAGE_SIZE, EngineConfig
from jaxspec.decoding import step
from jaxspec.distributed import memory
from jaxspec.distributed.devices import Devices
from jaxspec.distributed.memory import Memory
from jaxspec.drafters.none import NoDrafter
from jaxspec.engine import cache_planner
from jaxspec.errors import JaxspecWarning
from jaxspec.layers.weights import Compute
from jaxspec.loader import weight_bytes
from jaxspec.ops.kernels import XLA
from tests.support import tiny

PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4  # Of the tiny target.
H100 = 81559 * 2**20


@pytest.fixture(autouse=True)
def _no_other_engines(monkeypatch):
    monkeypatch.setattr(memory, "_reservations", weakref.WeakSet())
    for name in "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    return tiny.save(tiny.model(max_position_embeddings=2**16), tmp_path_factory.mktemp("long"))


@pytest.fixture
def card(monkeypatch):
    """Makes the CPU report its memory as a GPU does."""
    stats = {"bytes_limit": 0, "bytes_in_use": 0}
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda device: stats)
    return stats


def test_the_default_pool_holds_one_context_if_it_can_and_warns_if_it_ends_an_output(target, draft, monkeypatch):
    def build(free):
        monkeypatch.setattr(cache_planner, "Memory", Namespace(of=lambda devices: Memory(free, free, free)))
        return jaxspec.Engine(target, draft, max_batch=2)

    monkeypatch.setattr(cache_planner, "_loaded_bytes", lambda models: 0)
    assert [build(free).cache_tokens for free in (10**9, 890_000, 294_000)] == [256, 160, 128]
    with pytest.warns(JaxspecWarning, match=r"cache_tokens \(48\)"):
        assert len(build(154_000).generate([1]).token_ids) == 47


def test_engines_built_in_a_row_never_plan_on_the_same_bytes(long_context, card):
    card["bytes_limit"] = 10**8
    engines = [jaxspec.Engine(long_context, None, max_batch=1) for _ in range(6)]
    assert 0.9e8 < sum(engine.cache_tokens // PAGE_SIZE * PAGE_BYTES for engine in engines) < 1e8
    with pytest.raises(JaxspecError, match=r"Other engines hold 0\.10 GB"):
        jaxspec.Engine(long_context, None, max_batch=1, cache_tokens=2**16)
    engines.clear()  # No collection of cycles is needed to give their memory back.
    assert jaxspec.Engine(long_context, None, max_batch=1, cache_tokens=2**16).cache_tokens == 2**16


def test_a_pool_counts_once_whether_or_not_it_is_allocated(target, card):
    card["bytes_limit"] = 10**8
    engine = jaxspec.Engine(target, None, max_batch=8, chunk_tokens=16)
    planned = Memory.of(engine.loaded.devices).free
    engine.generate([1], max_tokens=1)
    card["bytes_in_use"] = sum(array.nbytes for array in jax.tree.leaves(engine.core.runner.state))
    assert Memory.of(engine.loaded.devices).free == planned < 10**8 - 64 * PAGE_BYTES


def test_on_a_cpu_other_pools_shrink_the_default_but_never_below_one_context(long_context, monkeypatch):
    monkeypatch.setattr(memory, "_host_memory", lambda: (10**9, 6 * 10**8))
    engines = [jaxspec.Engine(long_context, None) for _ in range(5)]
    first, second, third, *_, last = (engine.cache_tokens for engine in engines)
    assert first == second > third > last == 2**16


def test_the_engines_of_check_get_equal_pools_that_fit_together(long_context, card, monkeypatch):
    class EnoughSeenError(Exception):
        pass

    def note_pools(*args):
        raise EnoughSeenError([reservation.size for reservation in memory._reservations])

    card["bytes_limit"] = 10**8
    monkeypatch.setattr("jaxspec.drafters.ngram_table.MOST_ENTRIES", 128)  # The table would rival so small a pool.
    monkeypatch.setattr("jaxspec.bench.diagnosis.api.timed_round", note_pools)
    with pytest.raises(EnoughSeenError) as seen:
        jaxspec.check(long_context, [[1, 2]], draft="ngram")
    (sizes,) = seen.value.args
    assert len(sizes) == 6
    assert 5e6 < min(sizes) <= max(sizes) < 1.01 * min(sizes) < 1e8 / 7


@pytest.mark.parametrize("variable", [None, "XLA_CLIENT_MEM_FRACTION"])
def test_a_model_that_fits_the_card_but_not_jax_gets_the_setting_to_change(
    tmp_path, target, card, monkeypatch, variable
):
    def refusal(gigabytes):
        tiny.edit_json(folder / "config.json", intermediate_size=int(gigabytes * 1e9 / 5760), num_hidden_layers=20)
        with pytest.raises(JaxspecError, match=rf"take at least {gigabytes}\.00 GB") as caught:
            jaxspec.Engine(folder)
        return str(caught.value)

    folder, card["bytes_limit"] = tiny.clone(target, tmp_path), int(H100 * (0.5 if variable else 0.75))
    if variable:
        monkeypatch.setenv(variable, ".5")
    assert f"set {variable or 'XLA_PYTHON_CLIENT_MEM_FRACTION'}=0.97" in refusal(70)
    assert "FRACTION" not in refusal(90)


@pytest.mark.parametrize(("name", "max_batch", "cache_tokens"), [("Qwen3-8B", 32, 131072), ("Qwen3.5-27B", 16, 65536)])
def test_the_default_batch_and_cache_sizes_on_an_h100(card, name, max_batch, cache_tokens):
    target = abstract(shapes.plans(shapes.TARGETS[name], None, Compute(XLA, jnp.dtype("bfloat16")))[0])
    card["bytes_limit"] = int(0.75 * H100) - weight_bytes(target, 16)
    models, config = step.Models(target, NoDrafter()), EngineConfig()
    sizes, _ = cache_planner.plan_cache(models, config, target.max_context, 512, Devices(), engines=1)
    assert (sizes.max_batch, sizes.cache_tokens) == (max_batch, cache_tokens)


@pytest.mark.parametrize(("gigabytes", "max_batch"), [(32, 8), (16, 4), (10, 2), (4, 1)])
def test_the_default_batch_shrinks_until_its_sliding_windows_fit(monkeypatch, gigabytes, max_batch):
    """Each slot of this Mistral takes 1.1 GB, and two are spare."""
    fields = {"model_type": "mistral", "sliding_window": 4096}
    target = abstract(shapes.plans(fields, None, Compute(XLA, jnp.dtype("float32")))[0])
    monkeypatch.setattr(memory, "_host_memory", lambda: (gigabytes * 10**9,) * 2)
    sizes, _ = cache_planner.plan_cache(step.Models(target, NoDrafter()), EngineConfig(), 8192, 128, Devices(), 1)
    assert (sizes.max_batch, sizes.slots) == (max_batch, max_batch + 2)


def test_a_model_too_large_for_memory_is_refused_before_its_weights_are_needed(tmp_path, target, assert_refused):
    folder = tiny.clone(target, tmp_path)
    tiny.edit_json(folder / "config.json", intermediate_size=10**7, num_hidden_layers=200)
    (folder / "model.safetensors").unlink()
    assert_refused(folder, r"take at least 576\.00 GB, but [\d.]+ GB is free")
    assert_refused(folder, r"take at least 576\.00 GB on each of 2 devices", tensor_parallel=2, dtype="float32")


def test_narrow_and_wide_chunks_give_the_same_results(long_context):
    """XLA's kernels run the rest of a prompt in a narrow chunk, and the CPU kernels do not."""
    options = {"draft": None, "chunk_tokens": 160, "max_context": 512, "reuse_prefixes": False, "max_batch": 1}
    prompts, sampling = [tiny.prompt(length) for length in (128, 129, 170)], {"max_tokens": 2, "prompt_logprobs": 1}
    outs = jaxspec.generate(long_context, prompts, kernels="xla", **options, **sampling)
    for out, expected in zip(outs, jaxspec.generate(long_context, prompts, **options, **sampling), strict=True):
        tiny.assert_same(out, expected)


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_engines_that_are_built_and_dropped_compile_once_and_leave_nothing(
    long_context, monkeypatch, compilations, count
):
    """The pool is too small for one context, so it follows the free memory, which differs for every engine."""
    drift = itertools.count(0, 4_321)  # The free memory stays between two of the sizes that pools are rounded to.
    monkeypatch.setattr(memory, "_host_memory", lambda: (10**8, 41_000_000 + next(drift) % 2_000_000))

    def footprint(engines):
        for _ in range(engines):
            engine = jaxspec.Engine(long_context, depth=2, max_batch=1, chunk_tokens=16)
            assert len(engine.generate([1], max_tokens=3).token_ids) == 3
            assert engine.cache_tokens < engine.max_context
        gc.collect()
        process = psutil.Process()
        return process.memory_info().rss, len(process.memory_maps(grouped=False))

    jax.clear_caches()
    bytes_before, mappings_before = footprint(5)
    assert compilations.count("jit(decode)") == 1
    compilations.clear()
    bytes_after, mappings_after = footprint(count - 5)
    assert not compilations
    assert bytes_after - bytes_before < 40e6
    assert mappings_after - mappings_before < 40
