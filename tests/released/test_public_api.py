"""The released names, parameters and result fields. An addition passes these tests, and a removal or a rename fails."""

import inspect

import pytest

import jaxspec
from jaxspec import errors
from tests.released.common import ENGINE_OPTIONS, MODEL, missing_attributes

ANY_DEFAULT = object()
SAMPLING_OPTIONS = {
    "max_tokens": 9,
    "min_tokens": 2,
    "temperature": 0.5,
    "top_k": 7,
    "top_p": 0.75,
    "min_p": 0.125,
    "seed": 3,
    "n": 2,
    "stop": ("never",),
    "stop_token_ids": (269,),
    "ignore_eos": True,
    "repetition_penalty": 1.5,
    "presence_penalty": 0.25,
    "frequency_penalty": -0.25,
    "logit_bias": {4: 1.0},
    "logprobs": 2,
    "prompt_logprobs": 1,
}


class Released:
    """Each function here has the released signature of the callable that `SIGNATURES` pairs it with."""

    def engine(
        model,
        draft="auto",
        *,
        depth="auto",
        dtype="auto",
        quantize="auto",
        max_context=None,
        max_batch=ANY_DEFAULT,  # The value in effect is pinned below, since it may depend on the device.
        cache_tokens=None,
        chunk_tokens=None,
        reuse_prefixes=True,
        tensor_parallel=1,
        kernels="auto",
        revision=None,
    ): ...
    def engine_generate(self, prompt, params=None, *, audio=None, progress=None, **options): ...
    def engine_stream(self, prompt, params=None, *, audio=None, **options): ...
    def engine_warmup(self): ...
    def generate(model, prompt, params=None, *, audio=None, progress=None, **options): ...
    def benchmark(model, prompts=None, *, limit=None, progress=None, **options): ...
    def check(
        model, prompts=None, *, raw=False, limit=None, max_tokens=48, temperature=0, seed=0, progress=None, **options
    ): ...
    def convert_checkpoint(
        source,
        out,
        draft="auto",
        *,
        dtype="auto",
        verify=False,
        dry_run=False,
        overwrite=False,
        base=None,
        revision=None,
        progress=None,
    ): ...
    def train_head(
        model,
        out,
        data=None,
        *,
        minutes=None,
        steps=None,
        init=None,
        resume=False,
        depth=3,
        draft_vocab_size=8192,
        batch_size=None,
        feature_gb=2.0,
        seed=0,
        revision=None,
        progress=None,
    ): ...
    def completion(
        text,
        token_ids,
        finish_reason,
        logprobs,
        top_logprobs,
        prompt_logprobs,
        stats,
        error=None,
        spans=ANY_DEFAULT,
    ): ...
    def proposal(tokens, counts): ...
    def init_state(self, layout): ...
    def propose(self, state, context, depth): ...
    def observe(self, state, context, verified): ...
    def catch_up(self, state, context, width): ...


SIGNATURES = {
    "Engine": (jaxspec.Engine, Released.engine),
    "Engine.generate": (jaxspec.Engine.generate, Released.engine_generate),
    "Engine.stream": (jaxspec.Engine.stream, Released.engine_stream),
    "Engine.warmup": (jaxspec.Engine.warmup, Released.engine_warmup),
    "generate": (jaxspec.generate, Released.generate),
    "benchmark": (jaxspec.benchmark, Released.benchmark),
    "check": (jaxspec.check, Released.check),
    "convert_checkpoint": (jaxspec.convert_checkpoint, Released.convert_checkpoint),
    "train_head": (jaxspec.train_head, Released.train_head),
    "Completion": (jaxspec.Completion, Released.completion),
    "Proposal": (jaxspec.Proposal, Released.proposal),
    "Drafter.init_state": (jaxspec.Drafter.init_state, Released.init_state),
    "Drafter.propose": (jaxspec.Drafter.propose, Released.propose),
    "Drafter.observe": (jaxspec.Drafter.observe, Released.observe),
    "Drafter.catch_up": (jaxspec.Drafter.catch_up, Released.catch_up),
}


@pytest.fixture(scope="module")
def engine():
    return jaxspec.Engine(MODEL, max_batch=2, **ENGINE_OPTIONS)


def test_the_package_exports_the_released_names():
    names = "Completion Drafter Engine JaxspecError Proposal SamplingParams"
    names += " benchmark check convert_checkpoint generate train_head"
    assert set(jaxspec.__all__) >= set(names.split())
    assert not missing_attributes(jaxspec, names)


def test_the_exceptions_keep_their_base_classes():
    assert jaxspec.JaxspecError is errors.JaxspecError
    assert issubclass(errors.JaxspecError, Exception)
    assert issubclass(errors.JaxspecWarning, UserWarning)
    for name in ("CheckpointError", "KernelError", "OptionError", "OutputError", "PromptError", "TrainingError"):
        assert issubclass(getattr(errors, name), errors.JaxspecError), name
    assert issubclass(errors.OptionError, ValueError)
    assert issubclass(errors.PromptError, ValueError)


def test_each_kind_of_bad_input_raises_its_released_exception(engine, tmp_path):
    with pytest.raises(errors.CheckpointError):
        jaxspec.Engine(tmp_path / "absent")
    with pytest.raises(errors.OptionError):
        engine.generate("hi", top_p=2)
    with pytest.raises(errors.OptionError):
        jaxspec.Engine(MODEL, no_such_option=1)
    with pytest.raises(errors.PromptError):
        engine.generate([270])
    (tmp_path / "notes.txt").write_text("This folder is in use.")
    with pytest.raises(errors.OutputError):
        jaxspec.convert_checkpoint(MODEL, tmp_path)
    with pytest.raises(errors.TrainingError):
        jaxspec.train_head(MODEL, tmp_path / "head", [[270]], steps=1)


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_released_call_still_binds_the_same_way(name):
    current, released = (inspect.signature(function).parameters for function in SIGNATURES[name])
    for position, old in enumerate(released.values()):
        if old.kind is old.VAR_KEYWORD:
            assert any(new.kind is new.VAR_KEYWORD for new in current.values())
            continue
        new = current[old.name]
        if old.kind is old.POSITIONAL_OR_KEYWORD:
            assert (new.kind, list(current).index(old.name)) == (old.kind, position), old.name
        else:
            assert new.kind in (new.KEYWORD_ONLY, new.POSITIONAL_OR_KEYWORD), old.name
        if old.default is ANY_DEFAULT:
            assert new.default is not new.empty, old.name
        elif old.default is not old.empty:
            assert new.default == old.default, old.name
    for new in current.values():
        is_optional = new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
        assert new.name in released or is_optional, f"The new parameter {new.name} needs a default."


def test_sampling_params_keeps_its_keywords_and_defaults():
    given, default = jaxspec.SamplingParams(**SAMPLING_OPTIONS), jaxspec.SamplingParams()
    assert {name: getattr(given, name) for name in SAMPLING_OPTIONS} == SAMPLING_OPTIONS
    defaults = dict.fromkeys(SAMPLING_OPTIONS) | {"n": 1, "ignore_eos": False}
    assert {name: getattr(default, name) for name in SAMPLING_OPTIONS} == defaults


def test_an_engine_reports_its_defaults():
    engine = jaxspec.Engine(MODEL)
    assert (engine.depth, engine.max_context, engine.max_batch, engine.cache_tokens) == ("auto", 128, 8, 1024)
    assert (engine.audio_token, engine.audio_token_id, engine.partial_results) == (None, None, None)
    assert engine.kernels.keys() >= {"matmul", "paged_attention", "local_argmax", "expert_matmul"}
    assert engine.tokenizer.decode(engine.tokenizer.encode("hi")) == "hi"


def test_an_engine_reports_the_options_that_it_was_given():
    engine = jaxspec.Engine(MODEL, "ngram", depth=2, max_context=48, max_batch=3, cache_tokens=90, kernels="xla")
    assert (engine.depth, engine.max_context, engine.max_batch, engine.cache_tokens) == (2, 48, 3, 96)
    assert set(engine.kernels.values()) == {"xla"}


def test_a_completion_keeps_its_fields(engine):
    out, _ = engine.generate([5, 6, 7], **SAMPLING_OPTIONS)
    assert isinstance(out, jaxspec.Completion)
    assert (len(out.token_ids), out.finish_reason, out.error) == (9, "length", None)
    assert [type(logprob) for logprob in out.logprobs] == [float] * 9
    assert [len(top) for top in out.top_logprobs] == [2] * 9
    first, second, third = out.prompt_logprobs
    assert (first, 6 in second, 7 in third) == (None, True, True)
    assert "".join(span.text for span in out.spans) == out.text
    assert out.text

    stats = out.stats
    assert sum(stats.tokens_by_step) == 8
    assert stats.tokens_per_step == pytest.approx(8 / len(stats.tokens_by_step))
    assert [len(stats.drafted), len(stats.accepted), len(stats.acceptance), stats.reused_tokens] == [3, 3, 3, 0]
    assert not missing_attributes(stats, "prompt_seconds decode_seconds tokens_per_second plot")


def test_the_pieces_of_a_stream_keep_their_fields_and_marks(engine):
    *earlier, last = pieces = list(engine.stream([5, 6, 7], max_tokens=60, seed=1, ignore_eos=True))
    out = last.completion
    assert {piece.completion for piece in earlier} == {None}
    assert "".join(piece.text for piece in pieces) == out.text
    assert "".join(span.text for piece in pieces for span in piece.spans) == out.text
    assert [token for piece in pieces for token in piece.token_ids] == out.token_ids
    assert {span.mark for span in out.spans} == {"plain", "draft", "correction", "bonus"}


def test_generate_takes_the_keywords_of_the_engine_and_of_sampling(engine):
    params = jaxspec.SamplingParams(seed=1, max_tokens=12)
    out = jaxspec.generate(MODEL, "hi", params, max_tokens=5, draft=None, max_batch=2, **ENGINE_OPTIONS)
    assert out.token_ids == engine.generate("hi", params).token_ids[:5]
    assert not any(out.stats.drafted)


def test_a_conversion_report_keeps_its_fields(tmp_path):
    report = jaxspec.convert_checkpoint(MODEL, tmp_path / "out", "ngram", dry_run=True)
    assert (report.out, report.written, report.family, report.verified) == (tmp_path / "out", False, "llama", None)
    assert (report.tensors, report.parameters, report.weight_bytes, report.skipped) == (11, 5904, 11808, {})
    assert "gram" in report.drafter
