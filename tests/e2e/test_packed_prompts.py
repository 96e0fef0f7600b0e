"""Prompts that share a chunk give the results that each gives alone, and leave the drafter the same state."""

import pytest

from jaxspec import SamplingParams
from tests.conftest import cases
from tests.support import tiny
from tests.support.steering import check_draft_logits

# These hold each kind of state that a row hands to the next: pages, rings, both recurrences and the drafters' own.
PAIRS = ["model", "mtp", "mtp, mimo, three steps", "mtp, nemotron", "assistant", "dflash"]
# In chunks of five rows, the second prompt reuses a page from its own chunk, and the third spans two chunks.
PROMPTS = [tiny.prompt(33), [*tiny.prompt(33)[:25], 7], tiny.prompt(37, seed=1)]
OPTIONS = {"chunk_tokens": 80, "max_batch": 3, "cache_tokens": 240}


@pytest.mark.parametrize("name", cases(PAIRS, ["model", "mtp"]))
def test_tokens_and_draft_logits_match_after_packed_chunks(pair, name):
    check_draft_logits(pair(name), prompts=PROMPTS, **OPTIONS)


def test_each_prompt_of_a_chunk_keeps_its_own_options_and_logprobs(engine):
    options = [{"prompt_logprobs": 2}, {"temperature": 1, "seed": 0, "logprobs": 1}, {"prompt_logprobs": 0}]
    params = [SamplingParams(max_tokens=1, **one) for one in options]
    outs = engine(**OPTIONS).generate(PROMPTS, params)
    assert [out.stats.reused_tokens for out in outs] == [0, 16, 0]
    for out, prompt, one in zip(outs, PROMPTS, params, strict=True):
        tiny.assert_same(out, engine().generate(prompt, one))
