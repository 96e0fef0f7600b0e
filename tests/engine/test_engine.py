"""The public interface: prompts, defaults, errors and compilation."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec import JaxspecError, SamplingParams
from jaxspec.cpu_kernels import library
from jaxspec.errors import JaxspecWarning
from jaxspec.ops import kernels
from tests.support import tiny

CHAT = [{"role": "user", "content": "hi"}]


def test_every_form_of_prompt_gives_the_same_output(engine):
    plain = engine()
    ids = [tiny.BOS, *plain.tokenizer.encode("user: hi\nassistant:")]
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    forms = [CHAT, parts, "<s>user: hi\nassistant:", ids, tuple(ids), np.array(ids), list(np.array(ids))]
    expected = plain.generate(ids, max_tokens=8)
    assert expected.text == plain.tokenizer.decode(expected.token_ids, skip_special_tokens=True)
    batched = plain.generate(forms, max_tokens=8) + plain.generate(np.array([ids]), max_tokens=8)
    for out in [plain.generate(form, max_tokens=8) for form in forms] + batched:
        tiny.assert_same(out, expected)


def test_samples_nest_inside_a_batch_and_keywords_override_params(engine):
    one, two = engine().generate([[1], [2]], [SamplingParams(max_tokens=9), SamplingParams(n=2)], max_tokens=3)
    assert [len(out.token_ids) for out in (one, *two)] == [3, 3, 3]


def test_a_model_without_tokenizer_takes_and_returns_ids(tmp_path, engine):
    bare = jaxspec.Engine(tiny.save(tiny.model(), tmp_path, with_tokenizer=False), chunk_tokens=16)
    out = bare.generate([1, 2], max_tokens=5)
    assert (out.text, out.token_ids) == ("", engine().generate([1, 2], max_tokens=5).token_ids)
    with pytest.raises(JaxspecError, match="no tokenizer"):
        bare.generate("text")
    with pytest.raises(JaxspecError, match="stop strings need a tokenizer"):
        bare.generate([1], stop="x")


def test_defaults_come_from_the_generation_config(tmp_path, engine, target):
    folder, stored = tiny.clone(target, tmp_path), {"temperature": 0.6, "top_k": 9, "repetition_penalty": 1.4}
    banned = engine().generate([1], seed=3, max_tokens=1, **stored).token_ids[0]
    tiny.edit_json(
        folder / "generation_config.json", do_sample=True, max_new_tokens=14, suppress_tokens=[banned, 999], **stored
    )
    tuned, explicit = (
        jaxspec.Engine(folder, chunk_tokens=16),
        {"max_tokens": 14, "logit_bias": {banned: -np.inf}, **stored},
    )
    for given in {"seed": 3}, {"temperature": 0}, {"seed": 3, "top_k": 0, "logit_bias": {4: 2}}:
        expected = explicit | given | {"logit_bias": explicit["logit_bias"] | given.get("logit_bias", {})}
        tiny.assert_same(tuned.generate([1], **given), engine().generate([1], **expected))
    assert tuned.generate([1]).token_ids != tuned.generate([1]).token_ids
    assert len(tuned.generate([1], min_tokens=20).token_ids) == 20


def test_a_checkpoint_that_does_not_sample_is_greedy_until_sampling_is_asked_for(engine):
    def tokens(**options):
        return engine().generate([1], max_tokens=12, **options).token_ids

    assert tokens() == tokens(temperature=0)
    assert tokens(seed=1) == tokens(seed=1, temperature=1) != tokens()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([[1], []], {}, "Prompt 1: The prompt is empty"),
        ([1] * 128, {}, "128 tokens.*max_context"),
        ([1] * 70, {}, "cache holds 64"),
        ([1] * 10, {"max_tokens": 55}, "need 65 positions"),
        ([1, 270], {}, "token 1 is 270"),
        ([-1], {}, "token 0 is -1"),
        ([1.5], {}, "integers"),
        ([True], {}, "integers"),
        (None, {}, "not NoneType"),
        (b"bytes", {}, "not bytes"),
        (CHAT[0], {}, "not dict"),
        ("\ud800", {}, "Unicode"),
        ([{"content": "x"}], {}, '"role"'),
        ([{"role": "user"}], {}, '"content"'),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "must be text"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"temperature": "hot"}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_k": -2}, "top_k"),
        ([1], {"min_p": 1.5}, "min_p"),
        ([1], {"max_tokens": 0}, "max_tokens"),
        ([1], {"max_tokens": 2.5}, "max_tokens"),
        ([1], {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ([1], {"n": 0}, "n must"),
        ([1], {"seed": 2**64}, "seed"),
        ([1], {"stop": ""}, "stop"),
        ([1], {"stop": [3]}, "stop"),
        ([1], {"stop_token_ids": [270]}, "stop_token_ids"),
        ([1], {"stop_token_ids": 5}, "stop_token_ids"),
        ([1], {"stop_token_ids": np.array(5)}, "stop_token_ids"),
        ([1], {"stop_token_ids": b"ab"}, "stop_token_ids"),
        ([1], {"ignore_eos": np.array([1, 0])}, "ignore_eos"),
        ([1], {"ignore_eos": "no"}, "ignore_eos"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
        ([1], {"presence_penalty": 3}, "presence_penalty"),
        ([1], {"logit_bias": {270: 1}}, "logit_bias"),
        ([1], {"logit_bias": {1: float("nan")}}, "logit_bias"),
        ([1], {"logprobs": 271}, "logprobs"),
        ([1], {"prompt_logprobs": -2}, "prompt_logprobs"),
        ([1], {"max_new_tokens": 3}, "Did you mean 'max_tokens'"),
        ([1], {"params": {"seed": 1}}, "SamplingParams"),
        ([[1], [2]], {"params": [SamplingParams()]}, "2 prompts and 1"),
    ],
)
def test_a_bad_request_is_refused_before_compiling_and_the_engine_goes_on(
    engine, compilations, prompt, options, message
):
    small = engine("ngram", cache_tokens=64)
    with pytest.raises(JaxspecError, match=message):
        small.generate(prompt, **options)
    assert not compilations
    assert len(small.generate([1], max_tokens=3).token_ids) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": -1}, "depth"),
        ({"depth": 2.0}, "depth"),
        ({"depth": "4"}, 'depth must be "auto" or'),
        ({"quantize": "int3"}, "quantize must be one of"),
        ({"dtype": "int8"}, "dtype"),
        ({"dtype": np.float64}, "dtype must be one of"),
        ({"kernels": "fast"}, "kernels must be one of"),
        ({"kernels": "pallas"}, "NVIDIA GPU"),
        ({"max_batch": 0}, "max_batch"),
        ({"max_context": 129}, "limit is 128"),
        ({"cache_tokens": 0}, "cache_tokens"),
        ({"cache_tokens": 2**31 - 1}, "GB is free"),
        ({"chunk_tokens": 0}, "chunk_tokens"),
        ({"reuse_prefixes": "no"}, "reuse_prefixes"),
        ({"tensor_parallel": 0}, "tensor_parallel"),
        ({"tensor_parallel": 8}, "tensor_parallel is 8, but JAX sees 4"),
        ({"tensor_parallel": 3}, "3 devices cannot share .* Set tensor_parallel to one of 1, 2, 4.$"),
        ({"revision": "main"}, "is a folder"),
        ({"draft": "mtp"}, "no MTP head"),
        ({"draft": 3}, "draft must be"),
        ({"draft": "./no/such/draft"}, "draft folder ./no/such/draft does not exist"),
        ({"dept": 3}, "Did you mean 'depth'"),
    ],
)
def test_a_bad_engine_option_is_refused_before_compiling(target, compilations, options, message):
    with pytest.raises(JaxspecError, match=message):
        jaxspec.Engine(target, **options)
    assert not compilations


def test_without_native_kernels_xla_runs_after_one_warning(engine, target, monkeypatch):
    expected = engine().generate([1], max_tokens=9)
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    monkeypatch.setattr(library, "__package__", "jaxspec.ops")
    with pytest.warns(JaxspecWarning, match="not built.*slower") as warnings:
        fallback = jaxspec.Engine(target)
    assert len(warnings) == 1
    assert fallback.kernels == dict.fromkeys(kernels.OPERATIONS, "xla")
    tiny.assert_same(fallback.generate([1], max_tokens=9), expected)
    with pytest.raises(JaxspecError, match="not built"):
        jaxspec.Engine(target, kernels="cpu")


@pytest.mark.exhaustive
def test_nothing_compiles_after_warmup(target, draft, compilations):
    engine = jaxspec.Engine(target, draft, depth=3, max_batch=2, chunk_tokens=9)
    stream = engine.stream([1, 2], max_tokens=30, logprobs=1)
    next(stream)
    engine.warmup()
    assert (compilations.count("jit(decode)"), compilations.count("jit(prefill)")) == (6, 3)
    compilations.clear()
    tiny.assert_matches_reference(target, [1, 2], [*stream][-1].completion)
    rng = np.random.default_rng(0)
    for call in range(50):
        options = {
            "temperature": rng.random(),
            "top_k": rng.integers(9),
            "top_p": 1 - rng.random(),
            "logprobs": rng.integers(33),
            "prompt_logprobs": rng.integers(33),
            "frequency_penalty": rng.random(),
            "stop_token_ids": rng.integers(0, 256, rng.integers(40)),
            "logit_bias": dict.fromkeys(range(rng.integers(40)), 1),
        }
        prompts = [tiny.prompt(rng.integers(1, 90), call) for _ in range(rng.integers(1, 5))]
        engine.generate(
            prompts,
            seed=call,
            max_tokens=rng.integers(1, 30),
            **{k: v for k, v in options.items() if rng.random() < 0.3},
        )
    assert not compilations


def test_the_cache_is_donated(engine):
    plain = engine()
    pieces = plain.stream([1], max_tokens=9)
    next(pieces)
    before = jax.tree.leaves(plain.core.runner.state.cache)
    addresses = [pages.unsafe_buffer_pointer() for pages in before]
    list(pieces)
    assert all(pages.is_deleted() for pages in before)
    assert [pages.unsafe_buffer_pointer() for pages in jax.tree.leaves(plain.core.runner.state.cache)] == addresses


def test_a_misspelt_sampling_option_gets_a_suggestion():
    with pytest.raises(JaxspecError, match="Did you mean 'max_tokens'"):
        SamplingParams(max_token=3)


def test_a_subclass_of_sampling_params_may_change_a_default(engine):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Short(SamplingParams):
        max_tokens: int | None = 3

    assert (len(engine().generate([1], Short()).token_ids), Short(max_tokens=None).max_tokens) == (3, None)
    with pytest.raises(JaxspecError, match="max_tokens"):
        Short(max_tokens=0)


def test_prompts_that_share_their_params_share_one_checked_copy(engine):
    (first,), (second,) = engine().input_processor.make_requests([[1], [2]], None, allowed_token_ids=range(200))
    assert first.params is second.params


def test_64_bit_mode_changes_nothing(engine, target, draft):
    options = {"max_tokens": 9, "seed": 1, "top_k": 4, "logprobs": 1}
    with jax.enable_x64(True):
        out = jaxspec.generate(target, [1], draft=draft, depth=5, **options)
    tiny.assert_same(out, engine().generate([1], **options))
