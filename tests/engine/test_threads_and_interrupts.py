"""Threads that share an engine, abandoned streams and Ctrl-C. Most of these tests run on a fake runner."""

import concurrent.futures
import gc
import itertools
import multiprocessing
import sys
import threading
import tracemalloc
from pathlib import Path
from unittest import mock

import jax
import pytest

import jaxspec
from jaxspec import SamplingParams
from jaxspec.engine.detokenizer import Detokenizer
from jaxspec.engine.model_runner import ModelRunner
from tests.support import tiny
from tests.support.fake_runner import FakeRunner, continuation

PACKAGE = Path(jaxspec.__file__).parent


def press_ctrl_c(*args, **options):
    raise KeyboardInterrupt


def test_a_later_call_does_not_wait_for_the_whole_of_a_long_batch(fake, monkeypatch):
    engine, dispatch, later = fake(depth=0, max_batch=2), FakeRunner.dispatch, []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        def start_another_call(runner, batch):
            later[:] = later or [pool.submit(engine.generate, [200], max_tokens=2)]
            concurrent.futures.wait(later, timeout=0.01)  # This lets the other thread reach the lock.
            return dispatch(runner, batch)

        monkeypatch.setattr(FakeRunner, "dispatch", start_another_call)
        engine.generate([[token] for token in range(100)], max_tokens=2)
    admitted = [running.request.prompt for batch in engine.core.runner.batches for running in batch.admitted]
    assert admitted.index([200]) < 50  # It is 4 on an idle machine, and would be 100 if it had waited.


def test_threads_share_steps(fake):
    engine, together = fake(depth=0), threading.Barrier(3)

    def read(token):
        stream = engine.stream([token], max_tokens=100)
        next(stream)
        together.wait()
        return [*stream][-1].completion.token_ids

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(read, range(3))) == [continuation([token], 100) for token in range(3)]
    assert max(len(batch.rows) for batch in engine.core.runner.batches) == 3
    tiny.assert_no_page_is_held(engine)


def test_threads_may_share_real_engines(engine):
    engines = [engine("model"), engine("ngram")]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda token: engines[token % 2].generate([token], max_tokens=30), range(8)))
    for token, out in enumerate(outs):
        tiny.assert_same(out, engine().generate([token], max_tokens=30))


def test_leaving_a_stream_frees_its_pages(engine):
    speculative = engine("model")
    for _ in zip(range(3), speculative.stream([1]), strict=False):
        pass
    tiny.assert_no_page_is_held(speculative)
    tiny.assert_same(speculative.generate([2], max_tokens=20), engine().generate([2], max_tokens=20))


def test_a_stream_may_be_garbage_collected_in_the_middle_of_a_step(fake, monkeypatch):
    engine, fetch = fake(), FakeRunner.fetch
    abandoned = engine.stream([1])
    next(abandoned)
    monkeypatch.setattr(FakeRunner, "fetch", lambda *args: abandoned.close() or fetch(*args))
    assert engine.generate([2], max_tokens=20).token_ids == continuation([2], 20)
    tiny.assert_no_page_is_held(engine)


@pytest.mark.parametrize("interrupted_token", range(0, 12, 2))
def test_ctrl_c_in_the_detokenizer_leaves_another_callers_stream_whole(engine, monkeypatch, interrupted_token):
    speculative, options = engine("model"), {"max_tokens": 8, "logprobs": 1}
    stream = speculative.stream([1], **options)
    pieces, calls, add = [next(stream)], itertools.count(), Detokenizer.add

    def interrupt_once(*args, **keywords):
        if next(calls) == interrupted_token:
            raise KeyboardInterrupt
        add(*args, **keywords)

    monkeypatch.setattr(Detokenizer, "add", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        speculative.generate([2])
    pieces += stream
    tiny.assert_same(pieces[-1].completion, engine().generate([1], **options))
    assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text
    tiny.assert_no_page_is_held(speculative)


@pytest.mark.parametrize("is_second", [False, True], ids=["first", "second, during the clean-up"])
def test_ctrl_c_at_any_call_leaves_the_engine_and_an_open_stream_to_other_threads(fake, is_second):
    engine, folders = fake(depth=1, max_batch=2), (str(PACKAGE / "engine"), str(PACKAGE / "scheduler"))
    expected = engine.generate([1], max_tokens=12)

    def generate_until(point):
        """Returns whether the call reached that point, and so was interrupted."""
        points, fetch = itertools.count(), engine.core.runner.fetch

        def interrupt(frame, event, argument):  # Python looks for signals where these two events occur.
            is_ours = frame.f_code.co_filename.startswith(folders) and frame.f_code.co_name != "<genexpr>"
            if event in ("call", "c_return") and is_ours and next(points) == point:
                raise KeyboardInterrupt

        def lose_the_results(future):
            sys.setprofile(interrupt)
            raise KeyboardInterrupt

        try:
            with mock.patch.object(engine.core.runner, "fetch", lose_the_results if is_second else fetch):
                sys.setprofile(None if is_second else interrupt)
                engine.generate([2], max_tokens=2)
        except KeyboardInterrupt:
            if not is_second:
                return True
        finally:
            sys.setprofile(None)
        return next(points) > point

    for point in itertools.count():
        stream = engine.stream([1], max_tokens=12)
        pieces, was_interrupted = [next(stream), next(stream)], generate_until(point)
        other = threading.Thread(target=pieces.extend, args=[stream], daemon=True)
        other.start()
        other.join(timeout=60)
        tiny.assert_same(pieces[-1].completion, expected)
        assert "".join(piece.text for piece in pieces) == expected.text
        tiny.assert_no_page_is_held(engine)
        if not was_interrupted:
            break
    assert point > (30 if is_second else 300)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("use", ["generate", "an open stream", "a new engine"])
def test_a_forked_process_is_told_to_use_spawn(fake, target, use):
    engine = fake()
    next(stream := engine.stream([1]))
    uses = {
        "generate": lambda: engine.generate([1]),
        "an open stream": lambda: next(stream),
        "a new engine": lambda: jaxspec.Engine(target),
    }

    def in_the_child():
        with pytest.raises(jaxspec.JaxspecError, match="spawn"):
            uses[use]()

    (child := multiprocessing.get_context("fork").Process(target=in_the_child)).start()
    child.join(timeout=60)
    child.kill()
    assert child.exitcode == 0


def test_ctrl_c_while_waiting_for_the_device_keeps_the_prefix_cache(engine, monkeypatch):
    plain, prompt, waits = engine(), tiny.prompt(40, seed=77), itertools.count()
    plain.generate([1], max_tokens=2)  # Compiling waits for the device too, so it is done beforehand.
    with monkeypatch.context() as patch:
        patch.setattr(jax, "block_until_ready", lambda _: next(waits) == 5 and press_ctrl_c())
        with pytest.raises(KeyboardInterrupt):
            plain.generate(prompt, max_tokens=20)
    tiny.assert_no_page_is_held(plain)
    warm = plain.generate(prompt, max_tokens=20)
    assert warm.stats.reused_tokens == 32
    tiny.assert_same(warm, engine(reuse_prefixes=False).generate(prompt, max_tokens=20))


def test_ctrl_c_during_a_dispatch_frees_the_kv_cache_at_once(engine, monkeypatch):
    engine().generate([1], max_tokens=2)
    held_by_a_traceback = jax.tree.leaves(engine().core.runner.state)
    monkeypatch.setattr(ModelRunner, "run", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        engine().generate([1])
    assert {array.is_deleted() for array in held_by_a_traceback} == {True}


def test_an_interrupted_batch_keeps_its_finished_results(fake, monkeypatch):
    engine, prompts, fetch = fake(), [[1], [2], [3]], FakeRunner.fetch
    params = [SamplingParams(max_tokens=90), SamplingParams(max_tokens=3, n=2), SamplingParams(max_tokens=90)]

    def interrupt(runner, future):
        return press_ctrl_c() if len(future.batch.rows[0].request.tokens) > 20 else fetch(runner, future)

    with monkeypatch.context() as patch:
        patch.setattr(FakeRunner, "fetch", interrupt)
        with pytest.raises(KeyboardInterrupt, match="partial_results") as caught:
            engine.generate(prompts, params)
    first, samples, last = engine.partial_results
    assert (first, last, caught.value.partial_results) == (None, None, engine.partial_results)
    assert [sample.token_ids for sample in samples] == [continuation([2], 3)] * 2
    tiny.assert_no_page_is_held(engine)
    assert engine.generate(prompts, params)[0].token_ids == continuation([1], 90)


def test_an_engine_keeps_nothing_of_finished_requests(engine):
    def run(first):
        engine().generate([tiny.prompt(40, seed) for seed in range(first, first + 200)], max_tokens=4)
        gc.collect()
        return len(tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, f"{PACKAGE}/*")]).traces)

    engine().generate([[1]] * 8, max_tokens=2)  # Tracing the allocations of a compilation would take long.
    tracemalloc.start()
    try:
        before, after = run(0), run(200)
    finally:
        tracemalloc.stop()
    assert after - before < 100
