"""Tests `draft="self"`, and when `draft="auto"` chooses it."""

import pytest
import torch
import transformers

import jaxspec
from jaxspec import loader
from jaxspec.distributed.memory import Memory
from jaxspec.drafters.ngram_table import NGramTable
from jaxspec.scheduler.depth import DepthController
from tests.conftest import cases
from tests.oracles import qwen
from tests.oracles.targets import reference
from tests.support import pairs, tiny, weights
from tests.support.contract import FULL, PROMPTS, check_against_solo_plain
from tests.support.steering import check_draft_logits

# With an MLP of this size, each of two devices gets whole words of 4-bit codes.
TARGETS = {
    "dense": lambda folder: tiny.save(tiny.model(intermediate_size=192), folder),
    "sliding": lambda folder: tiny.save(
        tiny.model("qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1), folder
    ),
    "experts": qwen.save_qwen3_moe,
    "recurrent": lambda folder: qwen.save_qwen3_5(folder, steps=0, seed=1, intermediate_size=192),
}
CASES = [(name, 1) for name in TARGETS] + [("dense", 2), ("recurrent", 2)]


@pytest.mark.parametrize("case", cases(CASES, [("dense", 1)]), ids=str)
def test_the_copy_drafts_as_transformers_does_from_the_exact_targets_cache(tmp_path, monkeypatch, case):
    monkeypatch.setattr(loader, "FAST_TERMS", 3)  # The oracle does not round activations.
    target = TARGETS[case[0]](tmp_path / "target")
    rounded = weights.int4_copy(target, tmp_path, jaxspec.Engine(target, None).loaded.kernels)

    @torch.no_grad()
    def oracle(tokens, drafts):
        cache = transformers.DynamicCache(config=reference(target).config)
        reference(target)(torch.tensor([tokens[:-1]]), cache=cache, use_cache=True)
        for token in [tokens[-1], *drafts]:
            logits = reference(rounded)(torch.tensor([[token]]), cache=cache, use_cache=True).logits
        return logits[0, -1].numpy()

    check_draft_logits(pairs.Pair(target, "self", oracle), tensor_parallel=case[1])


@pytest.mark.parametrize("case", cases(CASES[1:], [("recurrent", 1)]), ids=str)
def test_other_families_and_several_devices_give_plain_decoding(tmp_path, case):
    target = TARGETS[case[0]](tmp_path)
    speculative = jaxspec.Engine(target, "self", **tiny.USUAL, max_batch=4, tensor_parallel=case[1])
    speculative.core.buckets.min_batch = 4
    plain = jaxspec.Engine(target, None, **tiny.USUAL)
    outs = check_against_solo_plain(speculative, plain, PROMPTS, FULL, max_tokens=24)
    assert sum(out.stats.drafted[0] for out in outs) > sum(out.stats.accepted[0] for out in outs) > 0


def test_the_copy_has_4_bits_and_no_cache_of_its_own(target):
    engine = jaxspec.Engine(target, "self")
    assert set(weights.bits_by_path(engine.loaded.drafter).values()) == {4, 8}
    assert set(weights.bits_by_path(engine.loaded.target).values()) == {32}
    assert engine.loaded.drafter.init_state(engine.core.cache_config) == ()
    assert isinstance(engine.core.runner.models.drafter.init_state(engine.core.cache_config), NGramTable)


def test_at_automatic_depth_a_large_batch_drafts_by_lookup(target, monkeypatch):
    """No two tokens repeat in this output, so lookup has nothing to propose."""
    monkeypatch.setattr(DepthController, "choose", lambda *args: 2)
    engine, prompts = jaxspec.Engine(target, "self", chunk_tokens=16), [[1], [2], [3]]
    batch, alone = (engine.generate(some, max_tokens=8, frequency_penalty=2) for some in (prompts, prompts[0]))
    assert alone.token_ids == batch[0].token_ids
    assert alone.stats.accepted[0]
    assert not any(out.stats.drafted[0] for out in batch)


def test_a_4_bit_target_refuses_it(target, assert_refused):
    assert_refused(target, 'cannot speed up a target with quantize="int4"', draft="self", quantize="int4")


def test_auto_chooses_it_only_where_it_pays_and_says_so(target, pair, tmp_path, monkeypatch):
    assert jaxspec.Engine(target).draft == "ngram"
    monkeypatch.setattr(loader, "LEAST_BYTES_FOR_SELF_DRAFT", 0)
    assert jaxspec.Engine(target).draft == "self"
    for options in ({"depth": 4}, {"quantize": "none"}, {"quantize": "int8"}, {"quantize": "int4"}, {"kernels": "xla"}):
        assert jaxspec.Engine(target, **options).draft == "ngram"
    assert {jaxspec.Engine(TARGETS[name](tmp_path / name)).draft for name in ("experts", "recurrent")} == {"ngram"}
    assert jaxspec.Engine(pair("mtp, mimo").target).draft == "mtp"
    assert jaxspec.Engine(target, depth=0).draft is None
    assert jaxspec.Engine(target, target).draft == str(target)

    size = loader.weight_bytes(jaxspec.Engine(target, None, kernels="xla").loaded.target, 32)
    monkeypatch.setattr(Memory, "of", lambda devices: Memory(10**9, 10**9, unreserved=int(1.5 * size)))
    assert jaxspec.Engine(target, cache_tokens=128).draft == "ngram"
