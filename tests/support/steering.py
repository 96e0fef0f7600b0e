"""Records a drafter's logits while an engine runs, and decides which of its drafts are accepted."""

import contextlib
import dataclasses
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec
from jaxspec.drafters.scripted import Scripted
from jaxspec.loader import Loader
from jaxspec.sampling.sampler import Sampler
from tests.support import tiny


class Call(NamedTuple):
    tokens: list[int]
    drafts: list[int]  # The earlier ones of its round.
    logits: np.ndarray
    chosen: int


class Steered(jaxspec.Drafter):
    """Notes each choice of a drafter in `calls`, then overrules it, so that random weights meet every acceptance."""

    def __init__(self, inner, scripts, calls):
        self.inner, self.taps, self.oracle = inner, inner.taps, Scripted(scripts)
        self.lookahead, self.lag, self.rests = inner.lookahead, inner.lag, inner.rests
        self.observes_packed_chunks = inner.observes_packed_chunks

        def note(tokens, length, room, drafts, first, logits, chosen):
            for row, column in np.argwhere(first + np.arange(chosen.shape[1]) < room[:, None] - 1):
                sequence, earlier = tokens[row, : length[row]].tolist(), drafts[row, : first + column].tolist()
                calls.append(Call(sequence, earlier, logits[row, column], chosen[row, column]))

        self.note = lambda *values: note(*map(np.array, values))

    def init_state(self, layout):
        return self.inner.init_state(layout)

    def observe(self, state, context, verified):
        return self.inner.observe(state, context, verified)

    def catch_up(self, state, context, width):
        return self.inner.catch_up(state, context, width)

    def propose_in_cache(self, state, context, depth):
        rows, note = context.rows, self.note
        right = self.oracle.propose((), context, depth)[0].tokens
        # Rounds accept all drafts, none, one, two and so on, which takes them to the lengths at which these stand.
        accepted = jnp.resize(jnp.array([n for n in (depth, *range(depth)) for _ in range(n + 1)]), tiny.CONTEXT)
        is_right = jnp.arange(depth) < accepted[rows.length - rows.prompt_length - 1][:, None]
        forced = jnp.where(is_right, right, (right + 1) % context.target.vocab_size)

        class Overruling(Sampler):
            def choose(self, head, hidden, drafts, first=0):
                choice = super().choose(head, hidden, drafts, first)
                logits = head.shards.max(head.local_logits(hidden, self.vocab_size))
                jax.debug.callback(note, rows.tokens, rows.length, rows.room, forced, first, logits, choice.tokens)
                return choice._replace(tokens=jax.lax.dynamic_slice_in_dim(forced, first, hidden.shape[1], 1))

        sampler = Overruling(rows, context.sampler.mode, context.target.head.compute.kernels)
        return self.inner.propose_in_cache(state, dataclasses.replace(context, sampler=sampler), depth)


@contextlib.contextmanager
def steering(scripts):
    """Wraps the drafter of each new engine in `Steered`, and yields the list of its calls."""
    calls, load = [], Loader.drafter

    def load_steered(*args):
        drafter, info = load(*args)
        return Steered(drafter, scripts, calls), info

    with mock.patch.object(Loader, "drafter", load_steered):
        yield calls


def check_draft_logits(pair, depth=3, prompts=None, max_tokens=None, **options):
    """Prompts end inside the first page, and past a page, a chunk and a window. The last request reuses a slot."""
    usual = [pair.script[:37]] if pair.script else [tiny.prompt(20), tiny.prompt(37, seed=1), tiny.prompt(1, seed=2)]
    prompts, max_tokens = prompts or usual, max_tokens or (19 if pair.script else max(24, 8 * depth))
    options = {"chunk_tokens": 7, "max_batch": 2, "cache_tokens": 112, "quantize": "none"} | options
    plain = pair.engine(None, chunk_tokens=16, max_batch=1).generate(prompts, max_tokens=max_tokens)
    with steering([pair.spoken(prompt) + out.token_ids for prompt, out in zip(prompts, plain, strict=True)]) as calls:
        engine = pair.engine(depth=depth, **options)
    engine.core.buckets.min_batch = len(prompts)  # The batch then needs no further programs as it drains.
    outs = engine.generate(prompts, max_tokens=max_tokens)

    for out, expected in zip(outs, plain, strict=True):
        tiny.assert_same(out, expected)
        assert set(out.stats.tokens_by_step) == set(range(1, depth + 2))
    compared = []
    for call in {(*call.tokens, -1, *call.drafts, call.logits.tobytes()): call for call in calls}.values():
        assert call.chosen == call.logits.argmax()
        if (expected := pair.oracle(call.tokens, call.drafts)) is not None:
            np.testing.assert_allclose(call.logits, expected, atol=1e-4, equal_nan=False)
            compared.append(len(call.drafts))
    assert min(compared.count(index) for index in range(depth)) >= 3
    return outs
