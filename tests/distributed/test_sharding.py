"""Tests tensor parallelism on simulated devices and across processes.

tests/drafters/test_draft_logits.py covers it for each family and drafter.
"""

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

BATCH_OF_ONE = {"chunk_tokens": 16, "max_batch": 1, "depth": 4}


@pytest.mark.parametrize("devices", cases([2, 4], [4]))
@pytest.mark.parametrize("kernels", cases(["auto", "xla", "pallas-interpret"], ["auto"]))
def test_tokens_logprobs_and_acceptance_match_one_device(engine, devices, kernels):
    """With four devices, the two KV heads are replicated, and the last shard of the vocabulary is padded."""
    sharded = engine("model", tensor_parallel=devices, kernels=kernels, max_batch=1)
    # In the original order, two draft tokens score within 2e-6 of each other, so rounding would decide between them.
    prompts = PROMPTS[::-1]
    for params in FUSED, FULL:
        outs = check_against_solo_plain(sharded, engine(max_batch=1), prompts, params, max_tokens=40)
        unsharded = engine("model", max_batch=1).generate(prompts, params, max_tokens=40)
        assert [out.stats.accepted for out in outs] == [out.stats.accepted for out in unsharded]


@pytest.mark.exhaustive
def test_sharded_pallas_kernels_match_one_device_on_a_batch_in_a_small_kv_cache(engine):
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
def test_other_sharded_families_match_transformers(tmp_path, family, fields):
    folder, prompt = tiny.save(tiny.model(family, **fields), tmp_path), tiny.prompt(20)
    out = jaxspec.generate(folder, prompt, tensor_parallel=4, max_tokens=12, logprobs=3, **BATCH_OF_ONE)
    tiny.assert_matches_reference(folder, prompt, out)


@pytest.mark.exhaustive
def test_two_mamba_groups_replicated_over_four_devices_match_transformers(tmp_path):
    folder, prompt = nemotron_h.save_nemotron_h(tmp_path, mamba_num_heads=8), tiny.prompt(20)
    out = jaxspec.generate(folder, prompt, tensor_parallel=4, max_tokens=12, logprobs=3, **BATCH_OF_ONE)
    tiny.assert_matches_reference(folder, prompt, out)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["mtp", "assistant"])
def test_a_prefix_cache_snapshot_is_reused_on_every_device(pair, name):
    engine = pair(name).engine(tensor_parallel=2, chunk_tokens=16, max_batch=2)
    engine.warmup()
    cold, warm = (engine.generate(tiny.prompt(50), max_tokens=20, logprobs=1) for _ in range(2))
    tiny.assert_same(warm, cold)
    assert warm.stats.reused_tokens == 32


def test_each_device_holds_only_its_shard(target):
    def bytes_by_device(devices):
        engine = jaxspec.Engine(target, None, tensor_parallel=devices, kernels="xla", chunk_tokens=16)
        engine.generate([1], max_tokens=1)
        arrays = jax.tree.leaves((nnx.state(engine.core.runner.models), engine.core.runner.state.cache))
        return [sum(array.addressable_shards[index].data.nbytes for array in arrays) for index in range(devices)]

    (unsharded,), (first, second) = bytes_by_device(1), bytes_by_device(2)
    assert unsharded / 2 <= first == second < 0.51 * unsharded


@pytest.fixture(scope="module")
def wide_vocab_model(tmp_path_factory):
    """Returns a model whose vocabulary is far larger than any of its other sizes."""
    return tiny.save(tiny.model(vocab_size=8002), tmp_path_factory.mktemp("wide"), with_tokenizer=False)


def largest_collective(folder, **options):
    engine = jaxspec.Engine(folder, folder, tensor_parallel=4, **BATCH_OF_ONE | {"depth": 2})
    compile_, compiled = jax.stages.Lowered.compile, []
    engine.generate([1], max_tokens=1, **options)  # After this, only the decode step is left to compile.
    with mock.patch.object(jax.stages.Lowered, "compile", lambda one: compiled.append(compile_(one)) or compiled[-1]):
        engine.generate([1], max_tokens=3, **options)
    (decode,) = compiled
    return max(exchanged_sizes(decode))


def test_no_collective_carries_a_vocabulary_wide_array(wide_vocab_model):
    assert largest_collective(wide_vocab_model) == 3 * 48  # This is the residual stream of three tokens.
    # With filters, each of the 4 shards sends its 64 largest logits for each of the 3 tokens.
    assert largest_collective(wide_vocab_model, logprobs=5, top_p=0.5, top_k=9) == 4 * 3 * 64


@pytest.mark.exhaustive
def test_a_deliberate_vocabulary_wide_collective_is_detected(wide_vocab_model, monkeypatch):
    def gather_logits(head, hidden, vocab_size, temperatures, keys):
        return noisy_argmax(head.shards.max(head.local_logits(hidden, vocab_size)), temperatures, keys)

    monkeypatch.setattr(VocabEmbedding, "argmax", gather_logits)
    programs.jitted.cache_clear()
    try:
        assert largest_collective(wide_vocab_model) > 8002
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
def test_every_shard_gets_the_best_token_of_all_shards(ids, scores, expected):
    best = jax.shard_map(Shards(4).best, mesh=Devices(4).mesh, in_specs=jax.P(AXIS), out_specs=jax.P(AXIS))
    winners, values = jax.jit(best)(jnp.array(ids), jnp.array(scores, jnp.float32))
    np.testing.assert_array_equal([winners, values], np.transpose([expected] * 4))


def test_a_draft_model_that_cannot_be_sharded_is_replicated(tmp_path, engine, target):
    indivisible = tiny.save(tiny.model(num_attention_heads=3, num_key_value_heads=3), tmp_path)
    sharded = jaxspec.Engine(target, indivisible, tensor_parallel=2, **BATCH_OF_ONE)
    outs = check_against_solo_plain(sharded, engine(max_batch=1), PROMPTS[1:], FUSED[1:], max_tokens=40)
    assert sum(out.stats.accepted[0] for out in outs) > 0


def test_drafts_that_differ_between_devices_do_not_change_the_output(engine, target):
    class DeviceDependentDrafter(jaxspec.Drafter):
        def init_state(self, layout):
            return jnp.int32(0)

        def propose(self, state, context, depth):
            tokens = jnp.full((len(context.slots), depth), 7 + jax.lax.axis_index(AXIS))
            return jaxspec.Proposal(tokens, jnp.full_like(context.slots, depth)), state + 1

    sharded = jaxspec.Engine(target, DeviceDependentDrafter(), tensor_parallel=2, **BATCH_OF_ONE)
    options = {"max_tokens": 30, "logit_bias": {7: 5, 8: 5}}
    outs = check_against_solo_plain(sharded, engine(max_batch=1), PROMPTS[:1], FULL[1:2], **options)
    assert outs[0].stats.accepted[0] > 0


def test_an_engine_runs_on_the_default_device(target):
    with jax.default_device(jax.devices()[2]):
        engine = jaxspec.Engine(target, None, **BATCH_OF_ONE)
    engine.generate([1], max_tokens=1)
    arrays = jax.tree.leaves((nnx.state(engine.core.runner.models), engine.core.runner.state))
    assert {array.device for array in arrays} == {jax.devices()[2]}


HOST_SCRIPT = """
import json, sys, jax, jaxspec
target, draft, address, index, prompts = sys.argv[1:]
jax.distributed.initialize(address, 2, int(index), None, "deactivate", coordinator_bind_address=address)
engine = jaxspec.Engine(target, draft, tensor_parallel=2, chunk_tokens=16, max_batch=2)
outs = engine.generate(json.loads(prompts), max_tokens=20, seed=1, logprobs=0)
outs += engine.generate([1], max_tokens=20, n=2, logprobs=0)
print(json.dumps([[out.token_ids, out.logprobs] for out in outs]))
"""


@pytest.mark.exhaustive
def test_two_processes_agree_with_each_other_and_with_one_device(engine, target, draft):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    commands = [
        [sys.executable, "-c", HOST_SCRIPT, target, draft, address, index, json.dumps(PROMPTS)] for index in "01"
    ]
    env |= {"JAX_PLATFORMS": "cpu"}
    hosts = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        first, second = (json.loads(host.communicate(timeout=300)[0].splitlines()[-1]) for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert first == second  # This includes the samples without a seed.
    expected = engine(max_batch=1).generate(PROMPTS, max_tokens=20, seed=1, logprobs=0)
    for (tokens, logprobs), out in zip(first[:-2], expected, strict=True):
        assert tokens == out.token_ids
        np.testing.assert_allclose(logprobs, out.logprobs, atol=1e-4)
