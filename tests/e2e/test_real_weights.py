"""SmolLM2-360M with the 135M draft, in the default dtype, against transformers in float32."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download

import jaxspec
from tests.conftest import cases
from tests.oracles.targets import reference
from tests.support import tiny

pytestmark = [pytest.mark.real_weights, pytest.mark.optimised_code]
TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of Norway?",
    "Write a Python function that reverses a string.",
    "Summarise: " + " ".join(f"On day {day} the ship sailed {7 * day} miles north." for day in range(1, 16)),
]
NAMES = ["short", "code", "longer than a chunk"]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]


@pytest.fixture(scope="module")
def speculative():
    return jaxspec.Engine(TARGET, DRAFT, max_batch=1, depth=4)


@pytest.mark.parametrize("name", cases(NAMES, NAMES[-1:]))
def test_greedy_tokens_and_logprobs_match_transformers(speculative, name):
    chat = CHATS[NAMES.index(name)]
    prompt = speculative.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    folder = Path(hf_hub_download(TARGET, "config.json")).parent
    expected = reference(folder).generate(torch.tensor([prompt]), max_new_tokens=48, do_sample=False)
    out = speculative.generate(chat, max_tokens=48, logprobs=5)
    assert out.token_ids == expected[0, len(prompt) :].tolist() == speculative.generate(chat, max_tokens=48).token_ids
    assert out.text == speculative.tokenizer.decode(out.token_ids, skip_special_tokens=True)
    tiny.assert_matches_reference(folder, prompt, out, atol=1e-3)
    assert out.stats.tokens_per_step > 2


@pytest.mark.exhaustive
def test_a_seed_gives_the_same_tokens_with_every_drafter(speculative):
    options = {"temperature": 0.8, "seed": 5, "max_tokens": 40}
    expected = [out.token_ids for out in speculative.generate(CHATS[:2], **options)]
    for draft in (None, "ngram"):
        assert [out.token_ids for out in jaxspec.generate(TARGET, CHATS[:2], draft=draft, **options)] == expected
