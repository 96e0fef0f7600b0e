"""Processed logprobs are those of the distribution that each token was drawn from."""

import numpy as np
import pytest
import torch
import transformers

from tests.support import tiny

PROMPT = tiny.prompt(20)
PENALTY = transformers.RepetitionPenaltyLogitsProcessor(1.3)
WARPERS = [
    transformers.TemperatureLogitsWarper(0.6),
    transformers.TopKLogitsWarper(6),
    transformers.TopPLogitsWarper(0.9),
]


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("temperature", [0.6, 0])
def test_processed_logprobs_match_transformers_processors(engine, target, temperature, devices):
    options = {"temperature": temperature, "top_k": 6, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 1}
    options |= {"max_tokens": 16, "logprobs": 10, "prompt_logprobs": 1}
    out = engine("model", logprobs_mode="processed_logprobs", tensor_parallel=devices).generate(PROMPT, **options)
    raw = engine("model").generate(PROMPT, **options)
    assert out.token_ids == raw.token_ids
    assert sum(out.stats.accepted)
    for ours, theirs in zip(out.prompt_logprobs[1:], raw.prompt_logprobs[1:], strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)

    tokens = PROMPT + out.token_ids
    logits = tiny.reference_logits(target, tokens)
    processors = transformers.LogitsProcessorList([PENALTY, *(WARPERS if temperature else [])])
    for index, position in enumerate(range(len(PROMPT), len(tokens))):
        expected = processors(torch.tensor([tokens[:position]]), logits[position - 1 : position]).log_softmax(-1)[0]
        np.testing.assert_allclose(out.logprobs[index], expected[tokens[position]], atol=2e-4)
        likeliest = {token.item(): value.item() for value, token in zip(*expected.topk(10), strict=True)}
        possible = {token: value for token, value in likeliest.items() if value > -np.inf}
        assert out.top_logprobs[index] == pytest.approx(possible, abs=2e-4)
