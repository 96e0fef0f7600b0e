"""Tensor parallelism, on simulated devices and across processes. test_draft_logits.py has each family and drafter."""

import json
import os
import socket
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec
from jaxspec.decoding import programs
from jaxspec.distributed.devices import Devices
from jaxspec.distributed.sharding import AXIS, Shards
from jaxspec.layers.vocab_embedding import VocabEmbedding
from jaxspec.ops.argmax import noisy_argmax
from tests.conftest import cases
from tests.oracles import nemotron_h
from tests.support import tiny
from tests.support.collectives import exchanged_sizes
from tests.support.contract import FULL, FUSED, PROMPTS, check_against_solo_plain

ALONE = {"chunk_tokens": 16, "max_batch": 1, "depth": 4}


@pytest.mark.parametrize("devices", cases([2, 4], [4]))
@pytest.mark.parametrize("kernels", cases(["auto", "xla", "pallas-interpret"], ["auto"]))
def test_tokens_logprobs_and_acceptance_are_those_of_one_device(engine, devices, kernels):
    """Four devices hold copies of the two KV heads, and the last has padding after its part of the vocabulary."""
    sharded = engine("model", tensor_parallel=devices, kernels=kernels, max_batch=1)
    prompts = PROMPTS[::-1]  # In their own order, two drafts come within 2e-6, and rounding chooses between them.
    for params in FUSED, FULL:
        outs = check_against_solo_plain(sharded, engine(max_batch=1), prompts, params, max_tokens=40)
        alone = engine("model", max_batch=1).generate(prompts, params, max_tokens=40)
        assert [out.stats.accepted for out in outs] == [out.stats.accepted for out in alone]


@pytest.mark.exhaustive
def test_the_pallas_kernels_run_on_a_batch_in_a_tight_pool(engine):
    sharded = engine("ngram", tensor_parallel=2, kernels="pallas-interpret", max_batch=2, cache_tokens=80)
    check_against_solo_plain(sharded, engine(max_batch=1), PROMPTS, FUSED, max_tokens=30)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen2", {"num_key_value_heads": 1}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}),
    ],
)
def test_other_families_against_transformers(tmp_path, family, fields):
    folder, prompt = tiny.save(tiny.model(family, **fields), tmp_path), tiny.prompt(20)
    out = jaxspec.generate(folder, prompt, tensor_parallel=4, max_tokens=12, logprobs=3, **ALONE)
    tiny.assert_matches_reference(folder, prompt, out)


@pytest.mark.exhaustive
def test_four_devices_hold_copies_of_two_mamba_groups(tmp_path):
    folder, prompt = nemotron_h.save_nemotron_h(tmp_path, mamba_num_heads=8), tiny.prompt(20)
    out = jaxspec.generate(folder, prompt, tensor_parallel=4, max_tokens=12, logprobs=3, **ALONE)
    tiny.assert_matches_reference(folder, prompt, out)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["mtp", "assistant"])
def test_a_snapshot_is_reused_on_every_device(pair, name):
    engine = pair(name).engine(tensor_parallel=2, chunk_tokens=16, max_batch=2)
    engine.warmup()
    cold, warm = (engine.generate(tiny.prompt(50), max_tokens=20, logprobs=1) for _ in range(2))
    tiny.assert_same(warm, cold)
    assert warm.stats.reused_tokens == 32


def test_each_device_holds_only_its_piece(target):
    def bytes_by_device(devices):
        engine = jaxspec.Engine(target, None, tensor_parallel=devices, kernels="xla", chunk_tokens=16)
        engine.generate([1], max_tokens=1)
        arrays = jax.tree.leaves((nnx.state(engine.core.runner.models), engine.core.runner.state.cache))
        return [sum(array.addressable_shards[index].data.nbytes for array in arrays) for index in range(devices)]

    (whole,), (first, second) = bytes_by_device(1), bytes_by_device(2)
    assert whole / 2 <= first == second < 0.51 * whole


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose vocabulary is far larger than anything else in it."""
    return tiny.save(tiny.model(vocab_size=8002), tmp_path_factory.mktemp("wide"), with_tokenizer=False)


def largest_exchange(folder, **options):
    engine = jaxspec.Engine(folder, folder, tensor_parallel=4, **ALONE | {"depth": 2})
    compile_, compiled = jax.stages.Lowered.compile, []
    engine.generate([1], max_tokens=1, **options)  # After this, only the decode step is left to compile.
    with mock.patch.object(jax.stages.Lowered, "compile", lambda one: compiled.append(compile_(one)) or compiled[-1]):
        engine.generate([1], max_tokens=3, **options)
    (decode,) = compiled
    return max(exchanged_sizes(decode))


def test_no_collective_carries_a_vocabulary_wide_array(wide):
    assert largest_exchange(wide) == 3 * 48  # The residual stream of three tokens.
    assert largest_exchange(wide, logprobs=5, top_p=0.5, top_k=9) == 4 * 3 * 64  # Each shard's largest logits.


@pytest.mark.exhaustive
def test_that_reading_finds_a_planted_one(wide, monkeypatch):
    def gather_logits(head, hidden, vocab_size, temperatures, keys):
        return noisy_argmax(head.shards.max(head.own_logits(hidden, vocab_size)), temperatures, keys)

    monkeypatch.setattr(VocabEmbedding, "argmax", gather_logits)
    programs.jitted.cache_clear()
    try:
        assert largest_exchange(wide) > 8002
    finally:
        programs.jitted.cache_clear()


@pytest.mark.parametrize(
    ("ids", "scores", "expected"),
    [
        ([9, 3, 5, 1], [2, 2, 2, 1], (3, 2)),
        ([0, 70, 0, 250], [-np.inf, -7, -np.inf, -5], (250, -5)),
        ([0, 0, 0, 0], [-np.inf] * 4, (0, -np.inf)),
        ([1, 0, 150, 250], [1, np.nan, 2, 3], (0, np.nan)),
    ],
    ids=["tie", "negative", "nothing", "nan"],
)
def test_the_best_of_the_shards(ids, scores, expected):
    best = jax.shard_map(Shards(4).best, mesh=Devices(4).mesh, in_specs=jax.P(AXIS), out_specs=jax.P(AXIS))
    winners, values = jax.jit(best)(jnp.array(ids), jnp.array(scores, jnp.float32))
    np.testing.assert_array_equal([winners, values], np.transpose([expected] * 4))


def test_a_draft_model_that_the_devices_do_not_divide_runs_whole_on_each(tmp_path, engine, target):
    odd = tiny.save(tiny.model(num_attention_heads=3, num_key_value_heads=3), tmp_path)
    sharded = jaxspec.Engine(target, odd, tensor_parallel=2, **ALONE)
    outs = check_against_solo_plain(sharded, engine(max_batch=1), PROMPTS[1:], FUSED[1:], max_tokens=40)
    assert sum(out.stats.accepted[0] for out in outs) > 0


def test_a_drafter_that_disagrees_with_itself_between_devices_changes_nothing(engine, target):
    class Fickle(jaxspec.Drafter):
        def init_state(self, layout):
            return jnp.int32(0)

        def propose(self, state, context, depth):
            tokens = jnp.full((len(context.slots), depth), 7 + jax.lax.axis_index(AXIS))
            return jaxspec.Proposal(tokens, jnp.full_like(context.slots, depth)), state + 1

    sharded = jaxspec.Engine(target, Fickle(), tensor_parallel=2, **ALONE)
    options = {"max_tokens": 30, "logit_bias": {7: 5, 8: 5}}
    outs = check_against_solo_plain(sharded, engine(max_batch=1), PROMPTS[:1], FULL[1:2], **options)
    assert outs[0].stats.accepted[0] > 0


def test_an_engine_runs_on_the_default_device(target):
    with jax.default_device(jax.devices()[2]):
        engine = jaxspec.Engine(target, None, **ALONE)
    engine.generate([1], max_tokens=1)
    arrays = jax.tree.leaves((nnx.state(engine.core.runner.models), engine.core.runner.state))
    assert {array.device for array in arrays} == {jax.devices()[2]}


HOST = """
import json, sys, jax, jaxspec
target, draft, address, index, prompts = sys.argv[1:]
jax.distributed.initialize(address, 2, int(index), None, "deactivate", coordinator_bind_address=address)
engine = jaxspec.Engine(target, draft, tensor_parallel=2, chunk_tokens=16, max_batch=2)
outs = engine.generate(json.loads(prompts), max_tokens=20, seed=1, logprobs=0)
outs += engine.generate([1], max_tokens=20, n=2, logprobs=0)
print(json.dumps([[out.token_ids, out.logprobs] for out in outs]))
"""


@pytest.mark.exhaustive
def test_two_processes_on_loopback(engine, target, draft):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    commands = [[sys.executable, "-c", HOST, target, draft, address, index, json.dumps(PROMPTS)] for index in "01"]
    env |= {"JAX_PLATFORMS": "cpu"}
    hosts = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        first, second = (json.loads(host.communicate(timeout=300)[0].splitlines()[-1]) for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert first == second  # The samples without a seed too.
    expected = engine(max_batch=1).generate(PROMPTS, max_tokens=20, seed=1, logprobs=0)
    for (tokens, logprobs), out in zip(first[:-2], expected, strict=True):
        assert tokens == out.token_ids
        np.testing.assert_allclose(logprobs, out.logprobs, atol=1e-4)
