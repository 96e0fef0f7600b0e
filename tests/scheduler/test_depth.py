"""depth="auto". The choice is tested against a simulated machine, so no test depends on the clock."""

import collections
import itertools
import statistics

import numpy as np
import pytest
from scipy.special import expit

import jaxspec
from jaxspec.drafters import draft_model
from jaxspec.drafters.mixed import Mixed
from jaxspec.drafters.scripted import Scripted
from jaxspec.numerics import noise
from jaxspec.scheduler.buckets import BatchShape
from jaxspec.scheduler.depth import CANDIDATE_DEPTHS, DepthController
from tests.conftest import cases
from tests.support import tiny
from tests.support.fake_runner import continuation

AUTO = {"depth": "auto", "chunk_tokens": 16, "max_batch": 1}


class Machine:
    """A pass is bound by memory up to `free_rows`. Its speed drifts, and one step in twenty stalls."""

    def __init__(self, rows=1, free_rows=5, draft_cost=0.06, compile_seconds=0, may_pad=False):
        self.shape, self.free_rows, self.draft_cost = BatchShape(rows), free_rows, draft_cost
        self.depths, self.compile_seconds, self.random = (
            DepthController(CANDIDATE_DEPTHS, may_pad=may_pad),
            compile_seconds,
            np.random.default_rng(0),
        )
        self.chosen, self.unread, self.backlog = [], collections.deque(), 0

    def cost(self, depth):
        rows = self.shape.rows
        return max(rows * (depth + 1) / self.free_rows, 1) + depth * self.draft_cost * max(rows / self.free_rows, 1)

    def share_of_best(self, acceptance, steps):
        """Runs some steps, each chosen before the last is read. Returns their speed over the best fixed depth's."""

        def tokens(depth):
            return sum(acceptance**position for position in range(depth + 1))

        caught_up = 0
        for _ in range(steps):
            self.chosen.append(depth := self.depths.choose(self.shape, self.compile_seconds, self.backlog))
            caught_up += self.backlog if depth else 0
            self.backlog = 0 if depth else self.backlog + self.shape.rows
            accepted = (self.random.random((self.shape.rows, depth)) < acceptance).cumprod(1).sum(1)
            pace = 1.5 + np.sin(len(self.chosen) / 100) / 2
            noise = self.random.lognormal(0, 0.05) * (3 if self.random.random() < 0.05 else 1)
            self.unread.append((depth, [(depth, count) for count in accepted], 0.1 * self.cost(depth) * pace * noise))
            if len(self.unread) > 1:
                self.depths.record(self.shape, *self.unread.popleft())
        seconds = sum(map(self.cost, self.chosen[-steps:])) + caught_up * self.draft_cost / self.free_rows
        speed = sum(map(tokens, self.chosen[-steps:])) / seconds
        return speed / max(tokens(depth) / self.cost(depth) for depth in range(8))


@pytest.mark.parametrize("acceptance", [0, 0.4, 0.75, 0.95])
@pytest.mark.parametrize(
    "machine",
    [{}, {"rows": 2}, {"rows": 32}, {"draft_cost": 0.4}, {"rows": 8, "free_rows": 200, "draft_cost": 0.03}],
    ids=str,
)
def test_auto_comes_close_to_the_best_fixed_depth(machine, acceptance):
    assert Machine(**machine).share_of_best(acceptance, 2000) > 0.95


@pytest.mark.parametrize(("rows", "second_tile"), [(1, 0), (2, 0), (4, 0), (32, 0), (1, 0.8)])
def test_auto_comes_close_to_the_best_depth_for_a_drafter_that_stops_early(rows, second_tile):
    """With AVX2 a pass has a cliff after six rows, so a few long drafts cost more than their mean length says."""
    machine, random, steps = Machine(rows), np.random.default_rng(0), 1500
    confidence = random.beta(0.9, 0.3, (steps, rows, 7))
    drafted = 1 + (confidence.cumprod(2) >= 0.3).sum(2)
    accepted = np.minimum((random.random(confidence.shape) < confidence).cumprod(2).sum(2), drafted)

    def cost(step, depth):
        counts = np.minimum(drafted[step], depth)
        tokens = (counts + 1).sum()
        return max(tokens / 5, 1) + second_tile * (tokens > 6) + 0.06 * max(counts.max(), counts.sum() / 5)

    def speed(depths):
        return (1 + np.minimum(accepted, np.c_[depths])).sum() / sum(map(cost, range(steps), depths))

    for step in range(steps):
        machine.chosen.append(depth := machine.depths.choose(machine.shape, 0, 0))
        counts = np.minimum(drafted[step], depth), np.minimum(accepted[step], depth)
        machine.depths.record(
            machine.shape, depth, [*zip(*counts, strict=True)], cost(step, depth) * random.lognormal(0, 0.05)
        )
    assert speed(machine.chosen) > 0.95 * max(speed([depth] * steps) for depth in range(8))


def test_a_useless_drafter_is_skipped_and_is_used_again_when_it_improves():
    machine = Machine(draft_cost=0.15)
    for acceptance in 0.8, 0, 0.8:
        machine.share_of_best(acceptance, 150)
        assert machine.share_of_best(acceptance, 200) > 0.93
        assert (machine.chosen[-200:].count(0) > 150) == (acceptance == 0)


def test_another_depth_is_compiled_only_once_it_would_have_repaid_its_compile_time():
    good, useless = Machine(compile_seconds=4), Machine(compile_seconds=4)
    good.share_of_best(0.75, 100)
    useless.share_of_best(0, 300)
    assert set(good.chosen) == set(useless.chosen[:40]) == {4}
    assert useless.chosen[-50:].count(0) > 40


def test_a_useless_drafter_is_dropped_at_once_where_one_program_serves_the_lower_depths():
    machine = Machine(draft_cost=0.15, compile_seconds=4, may_pad=True)
    assert machine.share_of_best(0, 96) > 0.9
    assert {machine.depths.program_for(machine.shape, depth) for depth in machine.chosen} == {4}
    machine.share_of_best(0, 2000)
    assert machine.depths.program_for(machine.shape, 0) == 0  # By now, the padding has cost as much as compiling.


@pytest.mark.parametrize("padding_is_free", [True, False])
def test_steps_without_a_match_count_against_ngrams_only_where_they_cost_time(padding_is_free):
    depths, shape, chosen = DepthController(CANDIDATE_DEPTHS, padding_is_free=padding_is_free), BatchShape(1), []
    for _ in range(300):
        chosen.append(depth := depths.choose(shape, 0, 0))
        depths.record(shape, depth, [(0, 0)], 1 + depth / 4 * (not padding_is_free))
    assert chosen.count(0) < 10 if padding_is_free else chosen.count(0) > 250


@pytest.fixture
def schedule(monkeypatch):
    """Overrules the choice with these depths, over and over."""

    def follow(*depths):
        endless = itertools.cycle(depths)
        monkeypatch.setattr(DepthController, "choose", lambda *args: next(endless))

    return follow


@pytest.fixture(params=["own programs", "one program"])
def programs(request, monkeypatch):
    """With "one program", steps of every depth run in that of depth 7, if the drafter allows it."""
    if request.param == "one program":
        monkeypatch.setattr(DepthController, "program_for", lambda self, shape, depth: 7 if self._may_pad else depth)


@pytest.fixture
def never_unsure(monkeypatch):
    monkeypatch.setattr(draft_model, "LEAST_CONFIDENCE", 0)


DRAFTERS = [
    "model",
    "mtp",
    "ngram",
    "assistant",
    "dflash",
    "eagle3",
    "speech",
    "recurrent model",
    "trained head",
    "self",
]


@pytest.mark.parametrize("name", cases(DRAFTERS, DRAFTERS[:1]))
def test_any_run_of_depths_gives_plain_decoding(pair, schedule, programs, name):
    prompts, options = [tiny.prompt(20), [5, 6, 7] * 7, tiny.prompt(1)], {"max_tokens": 50, "seed": 1, "logprobs": 2}
    expected = pair(name).engine(None, **AUTO).generate(prompts, **options)
    engine = pair(name).engine(**AUTO | {"max_batch": 2, "cache_tokens": 112})
    engine.core.buckets.min_batch = 2
    schedule(7, 0, 0, 0, 7, 7, 0)
    for out, plain in zip(engine.generate(prompts, **options), expected, strict=True):
        tiny.assert_same(out, plain)
    tiny.assert_no_page_is_held(engine)


@pytest.mark.parametrize("name", cases(["model", "assistant", "recurrent model"], ["model"]))
def test_a_draft_model_catches_up_exactly_and_leaves_no_page_with_a_gap(pair, schedule, never_unsure, programs, name):
    """The target is its own draft, so any rejection is a fault. These have full, sliding and recurrent layers."""
    engine, prompt = pair(name).engine(pair(name).target, **AUTO), tiny.prompt(20)
    schedule(7, 1, *[0] * 37, 7, 7, 0, 1, *[0] * 99)
    first = engine.generate(prompt, max_tokens=90, seed=1)
    schedule(7)
    second = engine.generate(prompt + first.token_ids, max_tokens=17, seed=1)
    assert first.stats.accepted == first.stats.drafted == [5, *[3] * 6]
    assert second.stats.tokens_by_step == [8, 8]
    assert second.stats.reused_tokens == (80 if name == "model" else 0)


def rounds_by_transformers(draft, prompt, output, temperature, seed):
    """How many drafts each step makes, and how many tokens it returns."""
    written = 1
    while written < len(output):
        drafts, confidence = [], 1
        while len(drafts) < min(7, len(output) - written - 1) and confidence >= draft_model.LEAST_CONFIDENCE:
            tokens = prompt + output[:written] + drafts
            (key,) = noise.position_keys(noise.request_key(seed, 0)[None], np.array([[len(tokens)]]))[0]
            gumbel = np.asarray(noise.gumbel(*key, np.arange(tiny.VOCAB)))
            scores = np.asarray(tiny.reference_logits(draft, tokens)[-1]) + temperature * gumbel
            drafts.append(int(scores.argmax()))
            confidence *= expit(np.ptp(np.sort(scores)[-2:]))
        returned = 1 + np.equal(drafts, output[written:][: len(drafts)]).cumprod().sum()
        written += returned
        yield len(drafts), returned


UNSURE = {"attention": ("model", 1), "recurrent": ("recurrent model", 1), "sharded": ("model", 2)}


@pytest.mark.parametrize("case", cases(UNSURE, ["attention"]))
def test_a_draft_model_stops_where_transformers_says_that_it_is_unsure(pair, schedule, monkeypatch, case):
    (name, devices), prompts, temperatures = UNSURE[case], [tiny.prompt(20), tiny.prompt(3, seed=1)], [0, 1.5]
    monkeypatch.setattr(draft_model, "LEAST_CONFIDENCE", 0.2)
    params = [jaxspec.SamplingParams(max_tokens=90, temperature=one, seed=1) for one in temperatures]
    expected = pair(name).engine(None, **AUTO).generate(prompts, params)
    engine = pair(name).engine(**AUTO | {"max_batch": 2, "tensor_parallel": devices})
    engine.core.buckets.min_batch = 2
    schedule(7)
    outs, early_stops = engine.generate(prompts, params), set()
    for prompt, temperature, out, plain in zip(prompts, temperatures, outs, expected, strict=True):
        tiny.assert_same(out, plain)
        rounds = rounds_by_transformers(pair(name).draft, prompt, plain.token_ids, temperature, seed=1)
        counts, returned = zip(*rounds, strict=True)
        assert out.stats.tokens_by_step == [*returned]
        assert out.stats.drafted == [sum(count > position for count in counts) for position in range(7)]
        early_stops |= set(counts[:-7]) - {7}
    assert len(early_stops) >= 3


@pytest.mark.parametrize(("accepts", "best_depth"), [(0, 0), (1, 1), (2, 2), (7, 7)])
def test_an_engine_settles_on_the_best_depth_for_its_runner(fake, accepts, best_depth):
    """Each draft of the fake runner costs a tenth of a step."""
    engine = fake(**AUTO)
    engine.core.runner.accepts = accepts
    for seed in range(6):
        assert engine.generate([seed], max_tokens=120).token_ids == continuation([seed], 120)
    depths = [batch.depth for batch in engine.core.runner.batches if not batch.spans]
    assert depths[0] == 4
    assert statistics.mode(depths[-60:]) == best_depth


def test_nothing_compiles_after_warmup_at_any_depth(target, draft, compilations, schedule, never_unsure):
    engine = jaxspec.Engine(target, draft, **AUTO)
    engine.warmup()
    compilations.clear()
    schedule(*CANDIDATE_DEPTHS)
    assert engine.generate([1, 2], max_tokens=60).stats.drafted[6]
    assert not compilations


@pytest.mark.parametrize(("right_for", "bias"), [(0, 100), (None, 3.5)], ids=["lookup is better", "the head is"])
def test_ngrams_overrule_a_head_only_where_they_guess_better(target, engine, right_for, bias):
    prompt, options = [7, 7, 7, 8], {"max_tokens": 61, "logit_bias": {7: bias, 8: 3.5}, "seed": 0}
    plain = engine().generate(prompt, **options)
    out = engine(Mixed(Scripted([prompt + plain.token_ids], right_for))).generate(prompt, **options)
    tiny.assert_same(out, plain)
    assert (engine("ngram").generate(prompt, **options).stats.acceptance[0] > 0.8) == (right_for == 0)
    assert set(out.stats.tokens_by_step[6 * (right_for == 0) : -1]) == {5}


def test_auto_mixes_in_ngrams_only_beside_a_drafter_that_allows_it(target, schedule):
    class Head(Scripted):
        may_be_overruled = True

    def accepts_any(drafter, depth):
        """The drafter is always wrong, and lookup always right."""
        engine = jaxspec.Engine(target, drafter([[7] * 40], right_for=0), **AUTO | {"depth": depth})
        return engine.generate([7, 7], max_tokens=30, logit_bias={7: 100}).stats.accepted[0] > 0

    schedule(4)
    assert [accepts_any(Head, "auto"), accepts_any(Head, 4), accepts_any(Scripted, "auto")] == [True, False, False]


@pytest.mark.parametrize("options", [{"depth": 7}, {"kernels": "xla"}], ids=str)
def test_a_draft_model_makes_every_draft_at_a_fixed_depth_or_where_padding_costs_time(target, draft, schedule, options):
    schedule(7)
    stats = jaxspec.generate(target, tiny.prompt(20), draft=draft, max_tokens=90, **AUTO | options).stats
    assert stats.drafted[6] == sum(written + 7 < 90 for written in np.cumsum([1, *stats.tokens_by_step[:-1]])) > 20
