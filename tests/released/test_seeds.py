"""A seed keeps the tokens that release 0.1.0 gave for it, under every sampling option.

Each case in `fixtures/seeds-v1.json` was chosen so that leaving out any of its options changes its tokens, as does
moving `top_k` by one. The exceptions have names that say so. No case is near a tie: random changes of about 1e-3 to
the logits leave its tokens as they are, so they hold on other processors.
"""

import pytest

import jaxspec
from tests.released.common import ENGINE_OPTIONS, FIXTURES, MODEL, read_json

CASES = read_json(FIXTURES / "seeds-v1.json")
# A sampler may take a shortcut when every row of a batch allows it, so two batches hold only one kind of request.
BATCHES = {
    "every case": sorted(CASES, key=lambda name: name[::-1]),  # This order separates similar cases.
    "no filters": [name for name in CASES if name.startswith(("temperature", "seed"))],
    "small top_k": [name for name, case in CASES.items() if 0 < case["options"].get("top_k", 0) <= 64],
}


@pytest.fixture(scope="module", params=[None, "auto"], ids=["plain", "draft model"])
def engine(request):
    return jaxspec.Engine(MODEL, request.param, max_batch=4, **ENGINE_OPTIONS)


def samples(result):
    return result if isinstance(result, list) else [result]


@pytest.mark.parametrize("name", CASES)
def test_a_request_alone_gives_the_released_tokens(engine, name):
    case = CASES[name]
    outs = samples(engine.generate(case["prompt"], **case["options"]))
    assert [out.token_ids for out in outs] == case["token_ids"]
    assert all(any(out.stats.drafted) == (engine.depth > 0) for out in outs)


@pytest.mark.parametrize("batch", BATCHES)
def test_requests_with_different_options_in_one_batch_give_the_released_tokens(engine, batch):
    names = BATCHES[batch]
    results = engine.generate(
        [CASES[name]["prompt"] for name in names], [jaxspec.SamplingParams(**CASES[name]["options"]) for name in names]
    )
    tokens = {name: [out.token_ids for out in samples(result)] for name, result in zip(names, results, strict=True)}
    assert tokens == {name: CASES[name]["token_ids"] for name in names}
