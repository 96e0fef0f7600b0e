"""Batching, preemption and the order of work, on a fake runner."""

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from jaxspec import SamplingParams
from jaxspec.config import EngineConfig
from jaxspec.loaded_models import load_models
from tests.support import tiny
from tests.support.fake_runner import FakeRunner, continuation, fake_engine
from tests.support.traffic import Traffic


def step_sizes(engine):
    return [len(batch.rows) for batch in engine.core.runner.batches if not batch.spans]


def kinds_of_batch(engine):
    return "".join("c" if batch.spans else "s" for batch in engine.core.runner.batches)


def test_a_free_row_is_filled_while_a_long_request_runs(fake):
    engine, params = fake(depth=0, max_batch=2), [SamplingParams(max_tokens=count) for count in (100, *[10] * 6)]
    outs = engine.generate([[token] for token in range(7)], params)
    assert [out.token_ids for out in outs] == [
        continuation([token], one.max_tokens) for token, one in enumerate(params)
    ]
    assert (len(step_sizes(engine)), step_sizes(engine).count(2)) == (99, 6 * 9)


def test_each_batch_is_dispatched_before_the_previous_one_is_fetched(fake, monkeypatch):
    """The exception is a lone request's last chunk, whose token should not wait for the decode step to compile."""
    events = []
    for name in "prefill", "decode", "fetch":
        call = getattr(FakeRunner, name)
        monkeypatch.setattr(
            FakeRunner, name, lambda *a, name=name, call=call, **k: events.append(name) or call(*a, **k)
        )
    fake(depth=0).generate(tiny.prompt(40), max_tokens=4)
    assert " ".join(events) == "prefill prefill fetch prefill fetch fetch decode decode fetch decode fetch fetch"


def test_an_open_stream_gets_a_step_after_every_eight_prompt_chunks(fake):
    engine = fake(depth=0)
    stream = engine.stream([1], max_tokens=100)
    next(stream)
    engine.generate([[token] for token in range(40)] + [tiny.prompt(16)] * 2, max_tokens=1, prompt_logprobs=0)
    kinds = kinds_of_batch(engine)
    assert kinds.count("c") == 1 + 40 + 2
    assert max(map(len, kinds.split("s"))) == 8
    assert [*stream][-1].completion.token_ids == continuation([1], 100)


def test_a_long_prompt_takes_turns_with_an_open_stream(fake):
    engine = fake(depth=0)
    stream = engine.stream([1], max_tokens=100)
    next(stream)
    assert engine.generate(tiny.prompt(120), max_tokens=1).token_ids == continuation(tiny.prompt(120), 1)
    assert kinds_of_batch(engine).startswith("c" + "cs" * 8)
    assert [*stream][-1].completion.token_ids == continuation([1], 100)


def test_the_newest_request_is_preempted_and_then_goes_on_where_it_was(fake):
    """Each request needs four pages in the end, and the cache has six."""
    engine, prompts = fake(cache_tokens=96, reuse_prefixes=False), [tiny.prompt(10, seed) for seed in range(2)]
    outs = engine.generate(prompts, max_tokens=54)
    assert [out.token_ids for out in outs] == [continuation(prompt, 54) for prompt in prompts]
    admitted = [running for batch in engine.core.runner.batches for running in batch.admitted]
    assert [running.request.prompt for running in admitted] == [prompts[0], prompts[1], prompts[1]]
    assert admitted[2].prefill_length > 32
    tiny.assert_no_page_is_held(engine)


def test_a_stop_string_ends_a_request_that_the_device_would_continue(fake):
    engine = fake(depth=0)
    texts = [engine.tokenizer.decode([token]) for token in continuation([1], 30)]
    stop = next(text for text in texts[3:] if text.isascii() and text not in texts[:3])
    assert engine.generate([1], stop=stop).token_ids == continuation([1], texts.index(stop) + 1)
    assert len(step_sizes(engine)) == texts.index(stop) + 1  # One step was dispatched ahead.
    tiny.assert_no_page_is_held(engine)


@pytest.mark.parametrize(("kernels", "widths"), [("xla", [128, 160, 160, 128]), ("cpu", [160] * 4)])
def test_the_rest_of_a_prompt_runs_in_a_narrow_chunk_where_padding_costs_time(tmp_path, kernels, widths):
    loaded = load_models(tiny.save(tiny.model(max_position_embeddings=512), tmp_path), EngineConfig(kernels=kernels))
    engine = fake_engine(loaded, chunk_tokens=160, reuse_prefixes=False)
    for length in 128, 129, 170:
        engine.generate(tiny.prompt(length), max_tokens=1)
    assert [batch.width for batch in engine.core.runner.batches] == widths


@pytest.mark.parametrize(
    ("name", "depth"), [("ngram", 0), ("ngram", 4), ("model", "auto"), ("mtp, mimo, three steps", 2), ("mtp", 4)]
)
@pytest.mark.parametrize("chunk_tokens", [16, 48], ids=["one prompt in a chunk", "packed"])
def test_random_traffic_in_a_small_cache_gives_each_request_its_own_tokens(pair, name, depth, chunk_tokens):
    """The pairs differ in what the scheduler must know: a resting drafter, a head that reads ahead, and snapshots."""
    loaded = load_models(pair(name).target, EngineConfig(pair(name).draft))
    engine = fake_engine(loaded, depth=depth, cache_tokens=96, max_batch=3, chunk_tokens=chunk_tokens)
    alone = fake_engine(loaded, depth=0, reuse_prefixes=False)
    run_state_machine_as_test(lambda: Traffic(engine, alone), settings=settings(max_examples=8, stateful_step_count=25))
