"""The step, conversion and training on stored checkpoints. `make test-newest` also runs these, on the newest JAX."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest

import jaxspec
from jaxspec import SamplingParams
from jaxspec.drafters.scripted import Scripted

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = FIXTURES / "speculators"
TARGET = STORED / "target-qwen3"
SMALL = {"chunk_tokens": 16, "depth": 3, "max_batch": 2}
PROMPTS = [[5, 6, 7] * 7, [9]]
PARAMS = [SamplingParams(temperature=0), SamplingParams(temperature=0.8, seed=1)]


def decode(draft, model=TARGET, logprobs=None, **options):
    engine = jaxspec.Engine(model, draft, **SMALL | options)
    return engine.generate(PROMPTS, PARAMS, max_tokens=25, logprobs=logprobs, ignore_eos=True)


@functools.cache
def plain():
    return decode(None, logprobs=0, kernels="xla")


def assert_as_plain(outs):
    for out, expected in zip(outs, plain(), strict=True):
        assert (out.error, out.token_ids) == (None, expected.token_ids)
        if out.logprobs is not None:
            np.testing.assert_allclose(out.logprobs, expected.logprobs, atol=1e-4)


@pytest.mark.parametrize("draft", ["ngram", STORED / "eagle3-qwen3", STORED / "dflash-qwen3"], ids=os.path.basename)
def test_a_drafter_changes_nothing(draft):
    assert_as_plain(decode(draft, logprobs=0))


@pytest.mark.parametrize(
    "options", [{"kernels": "cpu"}, {"kernels": "pallas-interpret"}, {"tensor_parallel": 2}], ids=str
)
def test_a_model_accepts_all_of_its_own_drafts(options):
    outs = decode(TARGET, quantize="none", **options)
    assert_as_plain(outs)
    assert [out.stats.tokens_by_step for out in outs] == [[4] * 6] * 2


def test_drafts_after_a_wrong_one_are_dropped():
    outs = decode(Scripted([prompt + out.token_ids for prompt, out in zip(PROMPTS, plain(), strict=True)], 1))
    assert_as_plain(outs)
    assert [out.stats.tokens_by_step for out in outs] == [[2] * 12] * 2


def test_a_stored_folder_gives_its_stored_output():
    expected = json.loads((FIXTURES / "converted-v1.json").read_text())
    out = jaxspec.generate(FIXTURES / "converted-v1", expected["messages"], logprobs=0, **SMALL)
    assert out.token_ids == expected["token_ids"]
    np.testing.assert_allclose(out.logprobs, expected["logprobs"], atol=1e-4)


def test_a_head_is_trained_resumed_and_bundled(tmp_path):
    train = functools.partial(jaxspec.train_head, TARGET, tmp_path / "head", depth=1, batch_size=1)
    train(steps=1)
    assert train(steps=2, resume=True).curve[-1].step == 2
    jaxspec.convert_checkpoint(TARGET, tmp_path / "out", tmp_path / "head")
    assert_as_plain(decode("auto", tmp_path / "out"))
