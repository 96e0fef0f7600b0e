"""A drafter that a user wrote against release 0.1.0 keeps working, and sees the same values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec
from tests.released.common import ENGINE_OPTIONS, MODEL

PROMPT, VOCAB_SIZE, HIDDEN_SIZE, EOS = list(range(10, 30)), 270, 16, 257
ROW_OPTIONS = {
    "temperature": 0.75,
    "top_k": 50,
    "top_p": 0.875,
    "min_p": 0.015625,
    "repetition_penalty": 1.25,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.25,
}
OPTIONS = ROW_OPTIONS | {"seed": 1, "min_tokens": 13, "max_tokens": 13, "logit_bias": {7: 2.0}, "stop_token_ids": [9]}
ROW_FIELDS = (
    "tokens length finished prompt_length reused min_length max_length key logit_bias is_stop is_held_back room"
)


class SelfDrafter(jaxspec.Drafter):
    """Drafts with the target itself, on a copy of its KV cache, so every draft is accepted if the interface works.

    It passes what it is given to `report`, for the tests to inspect.
    """

    taps = (0,)
    max_depth = 3
    lookahead = 0

    def __init__(self, report):
        self.report = report

    def init_state(self, layout):
        sizes = "pages", "slots", "max_context", "longest_write", "spare_slots", "max_batch", "table_width"
        self.report("layout", {name: getattr(layout, name) for name in sizes})
        return jnp.zeros(layout.slots, jnp.int32)  # This counts the tokens that each request has had verified.

    def propose(self, state, context, depth):
        rows, target, cache = context.rows, context.target, context.cache
        counts, drafts = context.wanted(depth), jnp.zeros((len(context.slots), depth), jnp.int32)
        newest = rows.read(rows.length - 1, 1)
        for index in range(depth):
            view = context.view(rows.length - 1 + index, (index < counts).astype(jnp.int32))
            features, cache, pending = target(newest, cache, view)
            cache = target.commit(cache, pending, view, view.counts)
            choice = context.sampler.choose(target.head, view.newest(features.hidden), drafts, first=index)
            newest = choice.tokens
            drafts = drafts.at[:, index].set(newest[:, 0])

        own_rows = jnp.arange(len(counts))
        values = {name: getattr(rows, name) for name in [*ROW_FIELDS.split(), *ROW_OPTIONS]}
        values["with_drafts"] = rows.append(own_rows, drafts, counts, rows.finished).gather(own_rows).tokens
        values |= {"observed": state[context.slots], "failed": choice.failed, "page_table": context.page_table}
        values["static"] = jnp.array([[context.deepest, target.vocab_size, target.max_context, target.recurrent]])
        self._report_first_row("propose", values)
        return jaxspec.Proposal(tokens=drafts, counts=counts), state

    def observe(self, state, context, verified):
        view, width = verified.view, verified.tokens.shape[1]
        assert (verified.following_audio, view.anchors) == (None, None)
        values = {
            "tokens": verified.tokens,
            "following": verified.following,
            "hidden": view.zero_padding(verified.features.hidden),
            "tap": verified.features.taps[0],
            "embeddings": context.target.embed(verified.tokens),
            "start": view.starts,
            "count": view.counts,
            "positions": view.positions(width),
            "is_real": view.is_real(width),
            "page_table": view.page_table,
        }
        self._report_first_row("step" if verified.proposed else "chunk", values)
        return state.at[view.slots].set(view.starts + view.counts, mode="drop")

    def _report_first_row(self, kind, values):
        jax.debug.callback(lambda values: self.report(kind, {name: x[0] for name, x in values.items()}), values)


@pytest.fixture(scope="module")
def generation():
    """Generates one completion with `SelfDrafter`. Returns the engine, the completion and the reports by kind."""
    reports = {"layout": [], "propose": [], "chunk": [], "step": []}
    drafter = SelfDrafter(lambda kind, values: reports[kind].append(jax.tree.map(np.array, values)))
    engine = jaxspec.Engine(MODEL, drafter, max_batch=2, cache_tokens=160, **ENGINE_OPTIONS)
    out = engine.generate(PROMPT, **OPTIONS)
    jax.effects_barrier()
    return engine, out, {kind: list(values) for kind, values in reports.items()}


def test_the_base_class_keeps_its_defaults():
    drafter = jaxspec.Drafter()
    assert (drafter.taps, drafter.max_depth, drafter.lookahead, drafter.lag) == ((), None, None, 0)
    assert (drafter.rests, drafter.may_be_overruled) == (False, False)
    assert drafter.init_state(None) == ()
    assert drafter.observe("state", None, None) == "state"


def test_drafts_that_the_sampler_chooses_from_the_targets_own_states_are_all_accepted(generation):
    _, out, _ = generation
    assert out.stats.tokens_by_step == [4, 4, 4]
    assert (
        out.token_ids == jaxspec.generate(MODEL, PROMPT, draft=None, max_batch=2, **ENGINE_OPTIONS, **OPTIONS).token_ids
    )


def test_the_layout_gives_the_sizes_of_the_engine(generation):
    *_, reports = generation
    sizes = {"pages": 10, "slots": 2, "max_context": 128, "longest_write": 16}
    assert reports["layout"][-1] == sizes | {"spare_slots": 0, "max_batch": 2, "table_width": 8}


def test_the_rows_hold_the_requests_tokens_and_options(generation):
    _, out, reports = generation
    (row,) = (row for row in reports["propose"] if row["length"] == 25)  # This is the second step.
    assert {name: row[name] for name in ROW_OPTIONS} == ROW_OPTIONS
    assert row["tokens"][:25].tolist() == PROMPT + out.token_ids[:5]
    assert row["with_drafts"][:28].tolist() == PROMPT + out.token_ids[:8]
    lengths = {"prompt_length": 20, "reused": 0, "min_length": 33, "max_length": 33, "room": 8, "observed": 24}
    assert {name: row[name] for name in lengths} == lengths
    assert not row["finished"]
    assert not row["failed"].any()
    assert row["key"].tolist() == [1641411168, 1963192212]
    assert row["logit_bias"].tolist() == [2.0 * (token == 7) for token in range(VOCAB_SIZE)]
    assert np.flatnonzero(row["is_stop"]).tolist() == np.flatnonzero(row["is_held_back"]).tolist() == [9, EOS]
    assert row["static"].tolist() == [3, VOCAB_SIZE, 128, False]
    assert row["page_table"].shape == (8,)


def test_the_drafter_observes_each_kept_token_with_its_features(generation):
    _, out, reports = generation
    text = PROMPT + out.token_ids
    chunks, steps = (
        sorted((one for one in reports[kind] if one["count"]), key=lambda one: one["start"])
        for kind in ("chunk", "step")
    )
    assert [(one["start"], one["count"]) for one in chunks] == [(0, 16), (16, 4)]
    assert [(one["start"], one["count"]) for one in steps] == [(20, 4), (24, 4), (28, 4)]
    for one in chunks + steps:
        start, end, is_real = one["start"], one["start"] + one["count"], one["is_real"]
        assert one["positions"][is_real].tolist() == list(range(start, end))
        assert one["tokens"][is_real].tolist() == text[start:end]
        assert one["following"][is_real].tolist() == text[start + 1 : end + 1]
        assert one["hidden"].shape == (len(is_real), HIDDEN_SIZE)
        assert one["hidden"].any(axis=1).tolist() == is_real.tolist()
        np.testing.assert_array_equal(one["tap"][is_real], one["embeddings"][is_real])  # The input of layer 0.
        assert one["page_table"][: (end - 1) // 16 + 1].all()  # Page 0 belongs to no request.


def test_a_drafter_with_state_takes_part_in_prefix_caching_by_setting_lookahead(generation):
    engine, out, _ = generation
    again = engine.generate(PROMPT, **OPTIONS)
    assert (again.stats.reused_tokens, again.token_ids) == (16, out.token_ids)


def test_max_depth_limits_the_depth():
    with pytest.raises(jaxspec.JaxspecError, match="depth"):
        jaxspec.Engine(MODEL, SelfDrafter(print), depth=4)


@pytest.mark.exhaustive
def test_automatic_depth_compiles_catch_up_for_a_drafter_that_rests():
    widths = []

    class Resting(jaxspec.Drafter):
        rests, max_depth = True, 1

        def propose(self, state, context, depth):
            rows = context.rows
            return jaxspec.Proposal(jnp.tile(rows.read(rows.length - 1, 1), depth), context.wanted(depth)), state

        def catch_up(self, state, context, width):
            widths.append(context.rows.read(context.rows.reused, width).shape[1])
            return state

    jaxspec.Engine(MODEL, Resting(), max_batch=1, chunk_tokens=16).warmup()
    assert widths
    assert max(widths) <= 16
