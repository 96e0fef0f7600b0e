"""`as_completed`, and closing an engine."""

import asyncio
import gc
import itertools
import weakref

import jax
import pytest

import jaxspec
from jaxspec import SamplingParams
from jaxspec.errors import EngineClosedError, JaxspecWarning, OptionError, PromptError
from tests.support import tiny
from tests.support.fake_runner import FakeRunner, continuation, fake_runners


def test_results_come_as_they_finish_with_their_index(fake):
    params = (SamplingParams(max_tokens=count, n=n) for count, n in [(40, 1), (2, 1), (20, 2)])
    results = list(fake().as_completed(([token] for token in range(3)), params))
    assert [index for index, _ in results] == [1, 2, 0]
    assert [one.token_ids for one in results[1][1]] == [continuation([2], 20)] * 2
    assert results[2][1].token_ids == continuation([0], 40)


def test_an_endless_iterable_is_read_lazily_and_may_use_the_engine(fake):
    engine, read = fake(max_batch=2), itertools.count()
    prompts = (engine.generate([next(read)], max_tokens=1).token_ids for _ in itertools.count())
    results = engine.as_completed(prompts, max_tokens=4)
    for index, out in itertools.islice(results, 30):
        assert out.token_ids == continuation(continuation([index], 1), 4)
    assert next(read) <= 30 + 4
    results.close()
    tiny.assert_no_page_is_held(engine)


def test_a_keyword_that_is_an_iterator_serves_every_prompt(fake):
    stops = iter(continuation([1], 3)[-1:])
    assert [len(out.token_ids) for _, out in fake().as_completed([[1], [1]], stop_token_ids=stops)] == [3, 3]


@pytest.mark.parametrize(
    ("prompts", "params", "error", "message"),
    [
        ([[1], [2], "", [3]], None, PromptError, "Prompt 2: The prompt is empty"),
        ([[1], [2], ["a", "b"]], None, PromptError, "Prompt 2: It is a list of 2 prompts"),
        ([[1], [2], [3]], iter([SamplingParams()] * 2), OptionError, "Prompt 2: params has no"),
        (([2 // count] for count in (2, 1, 0)), None, ZeroDivisionError, "zero"),
    ],
)
def test_the_prompts_before_a_failure_are_finished_first(fake, prompts, params, error, message):
    engine, results = fake(), {}
    with pytest.raises(error, match=message):
        results.update(engine.as_completed(prompts, params, max_tokens=9))
    assert [results[index].token_ids for index in sorted(results)] == [continuation([1], 9), continuation([2], 9)]
    tiny.assert_no_page_is_held(engine)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [(["hi"], {}, "iterable of prompts"), ([[]], {"top_p": 2}, "top_p"), ([["a"], []], {}, "1 prompts and 0")],
)
def test_bad_arguments_are_refused_before_the_first_result_is_asked_for(fake, args, options, message):
    with pytest.raises(jaxspec.JaxspecError, match=message):
        fake().as_completed(*args, **options)


def test_prompts_that_share_a_seed_get_the_warning(target):
    with fake_runners():
        engine = jaxspec.Engine(target, None, **tiny.USUAL)
    with pytest.warns(JaxspecWarning, match="share seed=0") as caught:
        list(engine.as_completed([[1]] * 40, seed=0, max_tokens=1))
    assert [one.filename for one in caught] == [__file__]


def test_a_closed_engine_refuses_every_call(fake):
    with fake() as engine:
        next(stream := engine.stream([1]))
    engine.close()
    uses = [
        lambda: next(stream),
        lambda: engine.generate([1]),
        lambda: engine.stream([1]),
        lambda: engine.as_completed([[1]]),
        lambda: engine.score([1], [[2]]),
        lambda: engine.update_weights({}),
        lambda: asyncio.run(engine.agenerate([1])),
        lambda: asyncio.run(asyncio.wait_for(anext(engine.astream([1])), None)),
        engine.warmup,
        engine.sleep,
        engine.__enter__,
    ]
    for use in uses:
        with pytest.raises(EngineClosedError, match="closed"):
            use()


def test_closing_frees_the_cache_and_the_weights_although_iterators_are_open(target):
    engine = jaxspec.Engine(target, None, **tiny.USUAL)
    iterators = engine.stream([1]), engine.as_completed([[1]] * 40, max_tokens=1)
    assert all(map(next, iterators))
    cache = jax.tree.leaves(engine.core.runner.state)
    weights = [*map(weakref.ref, jax.tree.leaves(engine.loaded.target))]
    engine.close()
    gc.collect()
    assert ({array.is_deleted() for array in cache}, {weight() is None for weight in weights}) == ({True}, {True})


def test_closing_leaves_shared_weights_alone(fake, engine):
    fake().close()
    assert {array.is_deleted() for array in jax.tree.leaves(engine("ngram").loaded.target)} == {False}


def test_a_signal_handler_may_close_the_engine_during_a_step(fake, monkeypatch):
    engine, fetch = fake(), FakeRunner.fetch
    monkeypatch.setattr(FakeRunner, "fetch", lambda *args: engine.close() or fetch(*args))
    with pytest.raises(EngineClosedError):
        engine.generate([1])
