"""Prefix reuse. test_contract.py and test_draft_logits.py have it for each drafter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec
from jaxspec.audio.encoder import AudioEncoder
from tests.oracles import perception
from tests.support import pairs, tiny
from tests.support.fake_runner import fake_engine


@pytest.fixture
def fresh(target):
    return lambda draft=None, **options: jaxspec.Engine(target, draft, **{"chunk_tokens": 16, **options})


def reused(engine, prompt, **options):
    return engine.generate(prompt, **{"max_tokens": 1, **options}).stats.reused_tokens


def test_whole_pages_are_reused_and_the_last_token_always_runs(fake):
    engine, prompt = fake(), tiny.prompt(64)
    assert [reused(engine, prompt[:length]) for length in (64, 64, 49, 48, 17, 16)] == [0, 48, 48, 32, 16, 0]


def test_a_page_is_reused_only_after_the_same_prefix(fake):
    engine, prompt = fake(), tiny.prompt(49)
    assert [reused(engine, one) for one in (prompt, prompt[16:], [prompt[0] ^ 1, *prompt[1:]])] == [0, 0, 0]


def test_samples_share_their_prompts_pages(fresh):
    """Four prompts of 65 tokens run at once in a pool of 128."""
    options = {"n": 4, "seed": 1, "max_tokens": 9, "logprobs": 1}
    outs = fresh(cache_tokens=128).generate(tiny.prompt(65), **options)
    apart = fresh(reuse_prefixes=False).generate(tiny.prompt(65), **options)
    assert [out.stats.reused_tokens for out in outs + apart] == [0, 64, 64, 64, 0, 0, 0, 0]
    for out, expected in zip(outs, apart, strict=True):
        tiny.assert_same(out, expected)


def test_the_least_recently_used_prefix_is_evicted_first_and_from_its_end(fake):
    engine, (first, second, third) = fake(depth=0, cache_tokens=96), (tiny.prompt(33, seed) for seed in range(3))
    assert [reused(engine, one) for one in (first, second, first, third, first, second)] == [0, 0, 32, 0, 32, 16]


def test_prompt_logprobs_are_computed_in_full(fresh):
    engine = fresh()
    cold, warm = (engine.generate(tiny.prompt(40), max_tokens=2, prompt_logprobs=1) for _ in range(2))
    tiny.assert_same(warm, cold)
    assert (len(warm.prompt_logprobs), warm.stats.reused_tokens) == (40, 0)


def test_a_drafter_with_state_is_shown_every_token_unless_it_sets_a_lookahead(fake):
    class Stateful(jaxspec.Drafter):
        def init_state(self, layout):
            return jnp.zeros(layout.slots)

    class Resuming(Stateful):
        lookahead = 2

    for drafter, expected in (Stateful(), 0), (Resuming(), 16):
        engine = fake_engine(fake().loaded.replace(drafter=drafter))
        assert [reused(engine, tiny.prompt(33)) for _ in range(2)] == [0, expected]


def test_a_shared_page_is_never_written_again(pair):
    """Not even by a head's later steps, whose rows lie behind the target's."""
    engine = pair("mtp, mimo, three steps").engine(chunk_tokens=16, max_batch=1, kernels="xla")

    def first_pages():
        state = engine.core.runner.state
        pools = jax.tree.leaves((state.cache, state.draft.caches))
        return [np.array(pages[1:3]) for pages in pools]

    reused(engine, tiny.prompt(50), max_tokens=9)
    before = first_pages()
    assert reused(engine, tiny.prompt(35), max_tokens=9) == 32
    np.testing.assert_array_equal(first_pages(), before)


@pytest.mark.parametrize("name", ["mtp", "assistant"])
@pytest.mark.exhaustive
def test_snapshots_serve_a_full_batch_of_samples_and_a_shared_prefix(pair, name):
    """The second prompt shows where the prompts diverge, and leaves a snapshot there for the rest."""
    engine, cold = (pair(name).engine(chunk_tokens=16, max_batch=2, reuse_prefixes=on) for on in (True, False))
    options = {"max_tokens": 9, "logprobs": 1, "seed": 1}
    prompts = [tiny.prompt(35) + tiny.prompt(40, seed) for seed in range(1, 7)]
    outs, expected = (
        one.generate(prompts, **options) + one.generate(tiny.prompt(50, seed=9), n=4, **options)
        for one in (engine, cold)
    )
    assert [out.stats.reused_tokens for out in outs] == [0, 0, 32, 32, 32, 32, 0, 32, 48, 48]
    for out, one in zip(outs, expected, strict=True):
        tiny.assert_same(out, one)
        assert out.stats.tokens_by_step == one.stats.tokens_by_step


def test_a_request_that_meets_a_nan_corrupts_no_shared_page(tmp_path, target, engine):
    folder, stem = tiny.clone(target, tmp_path), tiny.prompt(40)
    tiny.edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][269].fill_(np.nan))
    outs = jaxspec.generate(folder, [[*stem, 269], stem], draft=folder, max_tokens=5, logprobs=1, **tiny.USUAL)
    assert (outs[0].finish_reason, outs[1].stats.reused_tokens) == ("error", 32)
    tiny.assert_same(outs[1], engine().generate(stem, max_tokens=5, logprobs=1))


@pytest.mark.exhaustive
def test_warmup_covers_snapshots_and_audio(pair, compilations):
    speech = pair("speech").engine(chunk_tokens=16, max_batch=1)
    speech.warmup()
    compilations.clear()
    outs = speech.generate([tiny.prompt(50)] * 2, max_tokens=5)
    assert (outs[1].stats.reused_tokens, speech.core.cache_config.spare_slots) == (32, 2)
    assert not {"jit(prefill)", "jit(decode)", "jit(admit)", "jit(copy_slot)"} & set(compilations)


def test_the_same_clip_is_reused_without_encoding_and_another_of_its_length_is_not(pair, monkeypatch):
    speech, options = pair("speech"), {"max_tokens": 5, "logprobs": 1}
    engine, prompt = jaxspec.Engine(speech.target, None, chunk_tokens=16), [1, speech.placeholder, *tiny.prompt(30)]
    clip, other = pairs.clip(20), perception.speech(2, seed=99)[: len(pairs.clip(20))]
    cold, different = (engine.generate(prompt, audio=[one], **options) for one in (clip, other))
    monkeypatch.setattr(AudioEncoder, "__call__", None)
    warm = engine.generate(prompt, audio=[clip.copy()], **options)
    tiny.assert_same(warm, cold)
    assert [out.stats.reused_tokens for out in (cold, different, warm)] == [0, 0, 32]
    assert different.logprobs != cold.logprobs
