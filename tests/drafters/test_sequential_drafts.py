"""Tests how DSpark and DFlash 2 choose and cut their drafts. test_draft_logits.py covers their logits."""

import itertools
import re

import jax
import numpy as np
import pytest
import torch

import jaxspec
from jaxspec import loader
from jaxspec.drafters import dspark
from jaxspec.drafters.mixed import Mixed
from jaxspec.drafters.scripted import Scripted
from jaxspec.numerics import noise
from jaxspec.scheduler.depth import DepthController
from tests.oracles.dspark import dspark_outputs, save_dspark
from tests.support import pairs, tiny
from tests.support.steering import steering

pytestmark = pytest.mark.exhaustive
PROMPT, SMALL = tiny.prompt(20), {"chunk_tokens": 16, "max_batch": 1}


def proposals(pair, engine_options, **options):
    """Returns the tokens before each step that had room for all its drafts, with those drafts."""
    rounds, engine = {}, pair.engine(**SMALL | engine_options)

    def note(tokens, length, drafts):
        rounds[tuple(tokens[0, : length[0]].tolist())] = drafts[0].tolist()

    class Noting(Mixed):
        def propose(self, state, context, depth):
            proposal, head = self.head.propose(state.head, context, depth)
            jax.debug.callback(note, context.rows.tokens, context.rows.length, proposal.tokens)
            return proposal, state._replace(head=head)

    out = engine.with_depth(4, Noting(engine.loaded.drafter)).generate(PROMPT, max_tokens=24, **options)
    return [([*tokens], drafts) for tokens, drafts in rounds.items() if len(tokens) + 4 < 20 + len(out.token_ids)]


@pytest.mark.parametrize(
    ("name", "devices", "penalty"),
    [
        *itertools.product(["dspark, rnn", "dflash2"], [1], [0, -2]),
        ("dspark, rnn", 4, -2),
        ("dflash2", 4, 0),
    ],
)
def test_a_draft_gets_the_noise_of_its_token_id_and_penalties_for_the_drafts_before_it(pair, name, devices, penalty):
    """A negative penalty favours repeats, so it changes many drafts. Without one, the sampler is the fused one."""
    options = {"temperature": 0.8, "seed": 3, "frequency_penalty": penalty}
    rounds, repeats = proposals(pair(name), {"tensor_parallel": devices}, **options), 0
    for (tokens, drafts), index in itertools.product(rounds, range(4)):
        (key,) = noise.position_keys(noise.request_key(3, 0)[None], np.array([[len(tokens) + index]]))[0]
        scores = pair(name).oracle(tokens, drafts[:index]) + 0.8 * np.array(noise.gumbel(*key, np.arange(tiny.VOCAB)))
        scores -= penalty * np.bincount(tokens[len(PROMPT) :], minlength=tiny.VOCAB)
        assert drafts[index] == (scores - penalty * np.bincount(drafts[:index], minlength=tiny.VOCAB)).argmax()
        repeats += drafts[index] != scores.argmax()
    assert len(rounds) > 3
    assert bool(repeats) == bool(penalty)


@pytest.mark.parametrize("name", ["dspark", "dflash2"])
@pytest.mark.parametrize("is_trimmed", [True, False], ids=["low ids", "high ids"])
def test_an_int8_drafter_scores_only_low_ids_unless_the_text_has_high_ones(pair, monkeypatch, name, is_trimmed):
    """DSpark trims its own LM head and the Markov head's bias. DFlash 2 gets a trimmed copy of the target's head."""
    monkeypatch.setattr(loader, "TRIMMED_SIZE", 128)
    monkeypatch.setattr(loader, "LEAST_TRIMMED_SHARE", 0)
    prompt = [token % 128 + 128 * (not is_trimmed) for token in PROMPT]
    with steering([prompt]) as calls:
        engine = pair(name).engine(dtype="bfloat16", depth=3, **SMALL)
    assert engine.loaded.drafter.inner.vocabulary.head_is_copy == (name == "dflash2")
    engine.generate(prompt, max_tokens=5)
    first_round = [call for call in calls if len(call.tokens) == len(prompt) + 1]
    assert len(first_round) == 3
    for call in first_round:
        assert call.chosen == call.logits.argmax()
        assert np.isfinite(call.logits[128:]).any() != is_trimmed
        expected = pair(name).oracle(call.tokens, call.drafts)
        in_both = np.isfinite(expected) & np.isfinite(call.logits)
        assert in_both.sum() > 5
        assert 0 < np.abs(call.logits[in_both] - expected[in_both]).mean() < 0.1


CONFIDENT = {
    "with the Markov embedding": {},
    "without it": {"confidence_head_with_markov": False},
    "no Markov head, from row 1": {"confidence_head_with_markov": False, "markov_rank": 0, "sample_from_anchor": False},
}


@pytest.mark.parametrize("case", CONFIDENT)
def test_auto_verifies_the_drafts_that_the_confidence_head_expects_to_be_kept(tmp_path, monkeypatch, case):
    monkeypatch.setattr(DepthController, "choose", lambda self, *args: self.deepest)
    monkeypatch.setattr("jaxspec.decoding.programs.with_ngrams", lambda drafter: drafter)
    pair = pairs.original_dspark(tmp_path, block_size=6 + ("row 1" in case), **CONFIDENT[case])
    out = pair.engine(depth="auto", **SMALL).generate(PROMPT, max_tokens=30)
    counts = []
    for written in np.cumsum([1, *out.stats.tokens_by_step[:-1]]):
        drafts, chance = [], 1
        while len(drafts) < min(6, 29 - written):
            logits, confidence = dspark_outputs(pair.draft, pair.target, PROMPT + out.token_ids[:written], drafts)
            if (chance := chance * confidence) < dspark.LEAST_CONFIDENCE and drafts:
                break
            drafts.append(int(logits.argmax()))
        counts.append(len(drafts))
    assert out.stats.drafted[:6] == [sum(count > index for count in counts) for index in range(6)]
    assert len(set(counts[:-6])) > 1
    tiny.assert_same(out, pair.engine(None, **SMALL).generate(PROMPT, max_tokens=30))


def test_no_draft_is_cut_at_a_fixed_depth_or_where_padding_costs_time(pair):
    drafter = jaxspec.load(*pair("dspark")[:2]).drafter
    assert drafter.least_confidence == drafter.for_auto_depth(padding_is_free=False).least_confidence == 0


def test_a_head_that_cuts_its_drafts_does_not_cut_those_of_lookup(engine):
    class Unsure(Scripted):
        def propose(self, state, context, depth):
            proposal, state = super().propose(state, context, depth)
            return proposal._replace(counts=context.wanted(1)), state

    out = engine(Mixed(Unsure([[7] * 40], right_for=0))).generate([7, 7], max_tokens=30, logit_bias={7: 100})
    assert max(out.stats.tokens_by_step) == 5


@pytest.mark.parametrize("from_anchor", [True, False])
def test_check_reports_a_block_that_drafts_from_the_wrong_row(tmp_path, from_anchor):
    """The draft's layers add nothing, so its row 0 predicts as the target does, and its masked rows cannot."""
    target = tiny.save(built := tiny.chain([*range(40)]), tmp_path / "target")
    draft = save_dspark(tmp_path / "draft", target, sample_from_anchor=from_anchor)

    def copy_the_target(tensors):
        tensors |= {name: 0 * one for name, one in tensors.items() if re.search("o_proj|down_proj|markov_w2", name)}
        own = {"embed_tokens.weight": built.model.embed_tokens, "lm_head.weight": built.lm_head}
        tensors |= {name: layer.weight.data for name, layer in own.items()} | {"norm.weight": torch.ones(48)}

    tiny.edit_tensors(draft, copy_the_target)
    result = jaxspec.check(target, [[0, 1], [4, 5]], draft=draft, depth=1, chunk_tokens=16, max_tokens=30)
    assert result.agreement.holds
    assert [cause.name for cause in result.causes] == ([] if from_anchor else ["first row"])
    assert all("sample_from_anchor to true" in cause.advice and cause.acceptance > 0.9 for cause in result.causes)
