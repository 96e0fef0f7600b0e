"""Requests for each sampler mode, and the check that speculation changes none of their results."""

from jaxspec import SamplingParams
from tests.support import tiny

LOOP = [5, 6, 7] * 7
PROMPTS = [tiny.prompt(1), tiny.prompt(37, seed=1), LOOP, tiny.prompt(16, seed=2)]
FUSED = [SamplingParams(temperature=0), *(SamplingParams(temperature=t, seed=7) for t in (1, 0.3, 0.7))]
TOP_K = [
    SamplingParams(temperature=0.6, seed=1, top_k=20, top_p=0.95),
    SamplingParams(temperature=1, seed=2, min_p=0.1),
    SamplingParams(temperature=0),
    SamplingParams(temperature=1, seed=3, top_k=64, logit_bias={9: 4}, stop_token_ids=[9], min_tokens=6),
]
FULL = [
    SamplingParams(temperature=0, logprobs=5, prompt_logprobs=2),
    SamplingParams(temperature=0.8, seed=1, top_k=20, top_p=0.9, min_p=0.02, logprobs=0),
    SamplingParams(temperature=0.2, seed=2, repetition_penalty=1.3, presence_penalty=-1, frequency_penalty=0.2),
    SamplingParams(temperature=1, seed=3, logit_bias={9: 4}, stop_token_ids=[9], min_tokens=6, logprobs=2),
]


def check_against_solo_plain(speculative, plain, prompts, params, **options):
    outs = speculative.generate(prompts, params, **options)
    for out, prompt, one in zip(outs, prompts, params, strict=True):
        tiny.assert_same(out, plain.generate(prompt, one, **options))
    tiny.assert_no_page_is_held(speculative)
    return outs
