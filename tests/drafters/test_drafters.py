"""Tests the inputs that drafters get, and how the engine handles their proposals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxspec
from jaxspec.drafters.ngram import NGram
from tests.conftest import cases
from tests.oracles.targets import reference
from tests.support import tiny


def resized(model, vocab_size):
    """Resizes the vocabulary. Added tokens get huge logits, so they would be drafted unless they are masked."""
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model.lm_head.weight.data[tiny.VOCAB :] = 100 * torch.randn_like(model.lm_head.weight[tiny.VOCAB :])
    return model


@pytest.mark.parametrize("logprobs", cases([None, 1], [None]))
@pytest.mark.parametrize(("vocab_size", "least_acceptance"), [(320, 1), (258, 0.4)])
def test_a_draft_model_may_have_another_padded_vocabulary_size(
    tmp_path, engine, vocab_size, least_acceptance, logprobs
):
    options = {"max_tokens": 100, "temperature": 1, "seed": 0, "logprobs": logprobs}
    out = engine(tiny.save(resized(tiny.model(), vocab_size), tmp_path)).generate([1, 2], **options)
    tiny.assert_same(out, engine().generate([1, 2], **options))
    assert max(out.token_ids) >= 258
    assert out.stats.acceptance[0] >= least_acceptance


def test_a_draft_model_may_have_another_family_a_short_context_and_no_tokenizer(tmp_path, engine):
    other = tiny.model("qwen3", hidden_size=32, num_hidden_layers=1, num_key_value_heads=1, max_position_embeddings=8)
    out = engine(tiny.save(other, tmp_path, with_tokenizer=False)).generate(tiny.prompt(30))
    assert len(out.token_ids) == tiny.CONTEXT - 30
    tiny.assert_same(out, engine().generate(tiny.prompt(30)))


def test_a_drafter_sees_the_targets_states_and_following_tokens(target):
    seen = {}

    def record(starts, counts, *columns):
        for index in range(counts[0]):
            seen[int(starts[0]) + index] = [np.array(column[0, index]) for column in columns]

    class Recording(NGram):
        taps = (0, 1)

        def observe(self, state, context, verified):
            view, features = verified.view, verified.features
            jax.debug.callback(
                record, view.starts, view.counts, verified.tokens, verified.following, *features.taps, features.hidden
            )
            return super().observe(state, context, verified)

    prompt = [7, 8] * 10
    engine = jaxspec.Engine(target, Recording(), depth=4, chunk_tokens=8)
    out = engine.generate(prompt, max_tokens=30, logit_bias={7: 4, 8: 4})
    assert 0 < out.stats.acceptance[0] < 1
    tokens = prompt + out.token_ids
    inputs, following, *states = map(np.array, zip(*(seen[position] for position in sorted(seen)), strict=True))
    assert (inputs.tolist(), following.tolist()) == (tokens[:-1], tokens[1:])
    expected = reference(target)(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(states, torch.cat(expected).detach(), atol=1e-3)


def test_out_of_range_tokens_and_counts_do_not_change_the_output(engine):
    class OutOfRange(jaxspec.Drafter):
        def propose(self, state, context, depth):
            sign = context.rows.length % 2 * 2 - 1
            return jaxspec.Proposal(jnp.tile(sign[:, None] * 10**6, depth), sign * 99), state

    tiny.assert_same(engine(OutOfRange()).generate([1, 2], max_tokens=30), engine().generate([1, 2], max_tokens=30))


def test_a_proposal_of_the_wrong_shape_raises_an_error_with_both_shapes(engine):
    class TooDeep(NGram):
        def propose(self, state, context, depth):
            return super().propose(state, context, depth + 1)

    with pytest.raises(jaxspec.JaxspecError, match=r"shapes \[\(1, 4\), \(1,\)\], not \[\(1, 5\)"):
        engine(TooDeep()).generate([1, 2], max_tokens=3)


def test_a_drafters_state_may_repeat_an_array_or_hold_its_weights(engine):
    class Sharing(jaxspec.Drafter):
        def __init__(self):
            self.table = jnp.ones(3)

        def propose(self, state, context, depth):
            return jaxspec.Proposal(context.rows.tokens[:, :depth], context.wanted(depth)), state

        def init_state(self, layout):
            zeros = jnp.zeros(layout.slots)
            return zeros, zeros, self.table

    drafter = Sharing()
    tiny.assert_same(engine(drafter).generate([1, 2], max_tokens=9), engine().generate([1, 2], max_tokens=9))
    assert drafter.table.tolist() == [1, 1, 1]


@pytest.mark.parametrize(("name", "value", "message"), [("sizes", [1], "hashable"), ("taps", (9,), "target has 2")])
def test_an_unusable_drafter_attribute_raises_a_clear_error(engine, name, value, message):
    drafter = NGram()
    setattr(drafter, name, value)
    with pytest.raises(jaxspec.JaxspecError, match=message):
        engine(drafter).generate([1, 2], max_tokens=3)
