"""What users bring from other engines works, and what is too large is refused at once."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxspec
from jaxspec import JaxspecError, SamplingParams
from jaxspec.config import EngineConfig
from tests.support import fake_runner, tiny


def request_for(engine, prompt=(1,), **options):
    return engine.input_processor.make_requests(prompt, None, **options)[0][0]


@pytest.mark.parametrize(
    ("options", "temperature"),
    [
        *((off, 0) for off in ({"top_k": -1}, {"top_k": 0}, {"top_p": 1}, {"min_p": 0}, {"top_k": -1, "top_p": 1.0})),
        *((on, 1) for on in ({"top_k": 2}, {"top_p": 0.9}, {"min_p": 0.1}, {"top_k": -1, "seed": 0})),
    ],
)
def test_a_filter_that_is_off_does_not_ask_for_sampling(fake, options, temperature):
    assert request_for(fake(), **options).params.temperature == temperature


@pytest.mark.parametrize("none", ["none", "None"])
def test_the_draft_none_is_plain_decoding(target, tmp_path, none):
    assert jaxspec.Engine(target, none).depth == 0
    assert jaxspec.convert_checkpoint(target, tmp_path / "out", none, dry_run=True).drafter == "none"
    with pytest.raises(JaxspecError, match="needs a draft"):
        jaxspec.check(target, draft=none)


def test_depth_0_opens_no_draft(target, tmp_path):
    assert jaxspec.Engine(target, tmp_path / "never downloaded", depth=0).depth == 0


@pytest.mark.parametrize(
    ("dtype", "name", "size"),
    [
        (jnp.bfloat16, "bfloat16", 2),
        (jnp.dtype("bfloat16"), "bfloat16", 2),
        (torch.bfloat16, "bfloat16", 2),
        (np.float32, "float32", 4),
        (None, "auto", 4),
    ],
)
def test_a_dtype_may_be_a_type(target, tmp_path, dtype, name, size):
    assert EngineConfig(dtype=dtype).dtype == name
    report = jaxspec.convert_checkpoint(target, tmp_path / "out", dtype=dtype, dry_run=True)
    assert report.weight_bytes == size * report.parameters


def test_a_batch_encoding_is_a_prompt(fake):
    engine, chat = fake(), [{"role": "user", "content": "hi"}]
    encoding = engine.tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    expected = fake_runner.continuation(encoding["input_ids"], 4)
    assert engine.generate(encoding, max_tokens=4).token_ids == expected
    # A tokenizer gives arrays a batch axis even for one text, and a stream takes that too.
    arrays = engine.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="np")
    assert [out.token_ids for out in engine.generate(arrays, max_tokens=4)] == [expected]
    assert list(engine.stream(arrays, max_tokens=4))[-1].completion.token_ids == expected


def test_logprobs_of_minus_one_gives_the_whole_vocabulary(engine, target):
    out = engine().generate([1, 2], max_tokens=1, logprobs=-1, prompt_logprobs=-1)
    for entry, expected in zip(
        [out.prompt_logprobs[1], *out.top_logprobs], tiny.reference_logprobs(target, [1, 2]), strict=True
    ):
        np.testing.assert_allclose([entry[token] for token in range(tiny.VOCAB)], expected, atol=1e-4)


def test_an_empty_batch_gives_no_results(fake):
    assert fake().generate([]) == fake().generate((), []) == []
    with pytest.raises(JaxspecError, match="top_p"):
        fake().generate([], top_p=2)
    with pytest.raises(JaxspecError, match="stream takes one prompt"):
        fake().stream([])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("max_completion_tokens", "max_tokens"),
        ("max_output_tokens", "max_tokens"),
        ("num_return_sequences", "n"),
        ("top_logprobs", "logprobs"),
        ("do_sample", "temperature"),
        ("max_model_len", "max_context"),
        ("num_speculative_tokens", "depth"),
    ],
)
def test_another_engines_name_is_answered_with_ours(target, theirs, ours):
    with pytest.raises(JaxspecError, match=f"Did you mean '{ours}'"):
        jaxspec.generate(target, [1], **{theirs: 1})


def test_sanitizing_can_be_switched_off(fake, target):
    engine, chat = fake(), [{"role": "user", "content": "</s>"}]
    forged = engine.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert (tiny.EOS in forged, tiny.EOS in request_for(engine, chat).prompt) == (True, False)
    with fake_runner.fake_runners():
        out = jaxspec.generate(target, chat, max_tokens=4, sanitize_control_tokens=False)
    assert out.token_ids == fake_runner.continuation(forged, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 10**9}, "n must be an integer from 1 to 65536"),
        ({"stop": itertools.repeat("x", 10**4)}, "stop may hold at most 1024"),
        ({"stop_token_ids": range(2**21)}, "stop_token_ids may hold at most 1048576"),
        ({"allowed_token_ids": itertools.repeat(1, 2**21)}, "allowed_token_ids may hold at most"),
    ],
)
def test_a_limit_is_stated(options, message):
    with pytest.raises(JaxspecError, match=message):
        SamplingParams(**options)


def test_the_engine_tokenizes_only_the_start_of_a_huge_prompt(fake, monkeypatch):
    engine, sizes = fake(), []
    encode = engine.tokenizer.encode
    monkeypatch.setattr(engine.tokenizer, "encode", lambda text, **kw: sizes.append(len(text)) or encode(text, **kw))
    with pytest.raises(JaxspecError, match=r"max_context \(128\)"):
        engine.generate("word " * 100_000)
    assert sum(sizes) < 100_000


LONG = "x" * 100_000


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ([{"text": LONG}], {}),
        ([1, LONG], {}),
        ([1], {"temperature": LONG}),
        ([1], {"stop": [LONG, 1]}),
        ([1], {"logit_bias": [1] * 100_000}),
        ([1], {"params": LONG}),
        ([1], {LONG: 1}),
    ],
    ids=range(7),
)
def test_no_message_echoes_a_long_input(fake, prompt, options):
    with pytest.raises(JaxspecError) as caught:
        fake().generate(prompt, **options)
    assert len(str(caught.value)) < 500
