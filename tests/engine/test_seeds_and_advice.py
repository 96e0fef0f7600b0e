"""An engine's own seed, and its warnings about shared seeds and useless drafts."""

import warnings

import pytest

import jaxspec
from jaxspec import SamplingParams
from jaxspec.errors import JaxspecWarning
from tests.support import tiny
from tests.support.fake_runner import FakeRunner, fake_runners

HOT = {"temperature": 100, "max_tokens": 1}


def users_fake_engine(target, draft=None):
    with fake_runners():
        return jaxspec.Engine(target, draft, **tiny.USUAL)


def test_an_engines_seed_makes_a_run_repeatable_and_its_requests_independent(engine, target):
    def run(seed):
        seeded = jaxspec.Engine(target, None, seed=seed, **tiny.USUAL)
        return [out.token_ids[0] for _ in range(2) for out in seeded.generate([[1]] * 32, **HOT)]

    first = run(7)
    assert first == run(7) != run(-7)
    assert len(set(first)) > 45  # 64 independent draws from 272 tokens give 57 different ones on average.
    assert first[:32] != first[32:]


def test_a_requests_own_seed_overrules_the_engines(engine, target):
    expected = engine().generate([1], seed=3, **HOT).token_ids
    assert jaxspec.Engine(target, None, seed=7, **tiny.USUAL).generate([1], seed=3, **HOT).token_ids == expected
    assert jaxspec.generate(target, [1], draft=None, seed=3, **HOT | tiny.USUAL).token_ids == expected


def test_a_large_batch_that_shares_a_seed_gets_one_warning(target):
    engine, prompts = users_fake_engine(target), [[token] for token in range(32)]
    engine.generate(prompts[:31], seed=0, **HOT)
    engine.generate(prompts, seed=0, temperature=0, max_tokens=1)
    engine.generate([1], seed=0, n=32, **HOT)
    engine.generate(prompts, [SamplingParams(seed=seed) for seed in range(32)], **HOT)
    with pytest.warns(JaxspecWarning, match=r"32 prompts share seed=0.*Engine\(seed=") as caught:
        engine.generate(prompts, seed=0, **HOT)
    assert caught[0].filename == __file__
    engine.generate(prompts, seed=0, **HOT)


@pytest.mark.parametrize(("kind", "accepts", "count"), [("model", 0, 1), ("model", 1, 0), ("ngram", 0, 0)])
def test_a_draft_that_is_never_accepted_gets_one_warning(target, draft, monkeypatch, kind, accepts, count):
    monkeypatch.setattr(FakeRunner, "accepts", accepts)
    engine = users_fake_engine(target, draft if kind == "model" else kind)
    with warnings.catch_warnings(record=True, action="always") as caught:
        engine.generate([1], max_tokens=60)
        assert not caught
        for _ in range(4):
            engine.generate([1], max_tokens=60)
    assert [("jaxspec check" in str(one.message), one.filename) for one in caught] == [(True, __file__)] * count
