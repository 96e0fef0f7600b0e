"""Which prompts share a chunk, on a fake runner."""

import numpy as np
import pytest

import jaxspec
from jaxspec import SamplingParams
from jaxspec.config import EngineConfig
from jaxspec.loaded_models import load_models
from tests.support import tiny
from tests.support.fake_runner import continuation, fake_engine


def chunks(engine):
    return [[(span.start, span.stop) for span in batch.spans] for batch in engine.core.runner.batches if batch.spans]


def run(engine, prompts, counts):
    outs = engine.generate(prompts, [SamplingParams(max_tokens=count, ignore_eos=True) for count in counts])
    assert [out.token_ids for out in outs] == [*map(continuation, prompts, counts)]
    tiny.assert_no_page_is_held(engine)
    return outs


@pytest.fixture(scope="module")
def as_on_a_gpu(tmp_path_factory):
    folder = tiny.save(tiny.model(max_position_embeddings=512), tmp_path_factory.mktemp("target"))
    return load_models(folder, EngineConfig(kernels="xla"))


def test_prompts_fill_a_chunk_in_order_and_the_last_goes_on_in_the_next(fake):
    engine = fake(chunk_tokens=64)
    run(engine, [tiny.prompt(length, length) for length in (3, 17, 40, 1, 100)], [5] * 5)
    assert chunks(engine) == [[(0, 3), (0, 17), (0, 16)], [(16, 40), (0, 1), (0, 16)], [(16, 80)], [(80, 100)]]


def test_a_prompt_reuses_the_pages_that_another_writes_in_the_same_chunk(fake):
    engine = fake(chunk_tokens=96)
    outs = run(engine, [[*tiny.prompt(40), token] for token in range(4)], [5] * 4)
    assert [out.stats.reused_tokens for out in outs] == [0, 32, 32, 32]
    assert len(chunks(engine)) == 1


def test_a_users_drafter_sees_one_prompt_in_a_chunk_unless_it_allows_more(engine):
    class Own(jaxspec.Drafter):
        pass

    own = fake_engine(engine().loaded.replace(drafter=Own()), chunk_tokens=64)
    run(own, [[1], [2], [3]], [2] * 3)
    assert chunks(own) == [[(0, 1)]] * 3


def test_short_prompts_share_a_narrow_chunk_where_padding_costs_time(as_on_a_gpu):
    engine = fake_engine(as_on_a_gpu, chunk_tokens=512, max_batch=32)
    for count in 8, 9:
        run(engine, [[token] for token in range(count)], [1] * count)
    assert [(batch.shape.rows, batch.width) for batch in engine.core.runner.batches] == [(8, 16), (32, 16)]


@pytest.mark.parametrize("depth", [0, 4])
def test_the_throughput_benchmarks_prompts_take_at_most_16_chunks_with_a_gpus_defaults(as_on_a_gpu, depth):
    random = np.random.default_rng(0)
    lengths = random.permutation(np.geomspace(16, 256, 64).round().astype(int))
    counts = random.permutation(np.linspace(16, 128, 64).round().astype(int)).tolist()
    engine = fake_engine(as_on_a_gpu, chunk_tokens=512, max_batch=32, depth=depth)
    run(engine, [tiny.prompt(length, seed) for seed, length in enumerate(lengths)], counts)
    assert sum(stop - start for chunk in chunks(engine) for start, stop in chunk) == 5589
    assert len(chunks(engine)) <= 16


def test_a_free_slot_waits_for_another_only_as_long_as_a_chunk_costs(fake):
    """Three requests go on running, so the slot may miss three steps after the one that is in flight."""
    engine = fake(chunk_tokens=64, max_batch=4, depth=0)
    run(engine, [[token] for token in range(6)], [2, 50, 50, 50, 20, 20])
    sizes = [0 if batch.spans else len(batch.rows) for batch in engine.core.runner.batches]
    assert sizes[:8] == [0, 4, 3, 3, 3, 3, 0, 4]
