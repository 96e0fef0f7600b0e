"""Tests n-gram lookup. The reference is a plain search of the text."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxspec
from jaxspec.config import CacheConfig
from jaxspec.drafters.base import Context, Verified
from jaxspec.drafters.ngram import LEAST_CONFIDENCE, NGram
from jaxspec.drafters.ngram_table import MATCHES
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.sampling.sequences import Sequences
from tests.support import tiny

SIZE, DEPTH = 24, 5
LAYOUT = CacheConfig(0, 1, 2**13, SIZE)  # In a table this large, these few entries do not replace one another.
TEXTS = st.lists(st.integers(0, 2), min_size=1, max_size=SIZE)


def search(text, others):
    """Returns the drafts for `text`, after the earlier texts `others`."""
    drafts, confidence = [], 1
    while len(drafts) < DEPTH:
        found = [(0, None)]
        for length, is_own, rate in MATCHES:
            wanted = ([-1] * length + text + drafts)[-length:]
            for one in [text] if is_own else [*others, text]:
                padded = [-1] * length + one
                found += [(rate, one[at]) for at in range(1, len(one)) if padded[at : at + length] == wanted]
        rate, token = max(reversed(found), key=lambda match: match[0])
        if (confidence := confidence * rate) < LEAST_CONFIDENCE:
            break
        drafts.append(token)
    return drafts


@jax.jit
def drafts_after(texts, lengths, is_shared):
    """Runs each of the texts [count, SIZE] as a request of two chunks, and returns the last one's proposal."""
    drafter = NGram()
    table = drafter.init_state(LAYOUT)._replace(is_shared=is_shared)
    for serial, (text, length) in enumerate(zip(texts[:, None], lengths[:, None], strict=True), 1):
        rows = Sequences.empty(1, SIZE, 3)._replace(tokens=text, length=length, serial=jnp.array([serial]))
        context = Context(None, None, rows, None, None, None)
        for start in jnp.array([[0], [SIZE // 2]]):
            view = AttentionMetadata(None, None, start, jnp.clip(length - 1 - start, 0, SIZE // 2))
            tokens, following = rows.read(start, SIZE // 2), rows.read(start + 1, SIZE // 2)
            table = drafter.observe(table, context, Verified(view, tokens, following, None, proposed=False))
    return drafter.propose(table, context, DEPTH)[0]


@settings(max_examples=200, derandomize=True)
@given(TEXTS, TEXTS, st.booleans())
def test_lookup_proposes_what_a_plain_search_finds(earlier, text, is_shared):
    stored = jnp.array([(one + [1, 0, 2] * 8)[:SIZE] for one in (earlier, text)])  # The rest must be ignored.
    tokens, counts = drafts_after(stored, jnp.array([len(earlier), len(text)]), is_shared)
    assert tokens[0, : counts[0]].tolist() == search(text, [earlier] * is_shared)


def test_drafts_are_accepted_on_repeating_text(engine):
    out = engine("ngram").generate([7] * 48, max_tokens=21, logit_bias={7: 100})
    assert out.stats.tokens_by_step == [5] * 4


@pytest.mark.parametrize("reuse_prefixes", [True, False])
def test_an_earlier_output_is_looked_up_unless_reuse_is_off(target, reuse_prefixes):
    engine = jaxspec.Engine(target, "ngram", reuse_prefixes=reuse_prefixes, **tiny.USUAL)
    first, second = (engine.generate(tiny.prompt(9), max_tokens=41, temperature=2, seed=0) for _ in range(2))
    tiny.assert_same(second, first)
    assert len(first.stats.tokens_by_step) > 35
    if reuse_prefixes:
        assert len(second.stats.tokens_by_step) <= 10
    else:
        assert (second.stats.drafted, second.stats.accepted) == (first.stats.drafted, first.stats.accepted)


def test_lookup_copies_from_a_reused_prefix(target):
    engine, prefix = jaxspec.Engine(target, "ngram", **tiny.USUAL), list(range(10, 42))
    engine.generate([*prefix, 1], max_tokens=1)
    # The first output token continues a run of the prefix, and appears nowhere else.
    stats = engine.generate([*prefix, *prefix[:8]], allowed_token_ids=[prefix[8]], max_tokens=3).stats
    assert (stats.reused_tokens, stats.drafted[0]) == (32, 1)


def test_lookup_does_no_work_in_proportion_to_the_context():
    def operations(max_context):
        def propose(table, rows):
            return NGram().propose(table, Context(None, None, rows, None, None, None), DEPTH)[0]

        table = NGram().init_state(dataclasses.replace(LAYOUT, max_context=max_context))
        return jax.jit(propose).lower(table, Sequences.empty(1, max_context, 3)).cost_analysis()["flops"]

    assert 0 < operations(2**17) == operations(2**13)
