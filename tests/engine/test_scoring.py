"""`Engine.score` against transformers, and the count of tokens that it runs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import jaxspec
from jaxspec.errors import OptionError, PromptError
from jaxspec.inputs import continuations
from jaxspec.scheduler.kv_cache_manager import PrefixCacheConfig
from tests.conftest import cases
from tests.support import tiny
from tests.support.fake_runner import FakeRunner, continuation

CHOICES = [[7], [8, 9], [10, 11, 12], [13, 14, 15, 16, 17]]
FAMILIES = [
    "ngram",
    "recurrent model",
    "mtp",
    "mtp, mimo, three steps",
    "mtp, nemotron",
    "assistant",
    "dflash",
    "speech",
]


def assert_match(scores, prompt, choices, reference):
    for score, choice in zip(scores, choices, strict=True):
        expected = reference(prompt + choice[:-1])[len(prompt) - 1 :]
        assert score.token_ids == choice
        np.testing.assert_allclose(score.logprobs, expected[np.arange(len(choice)), choice], atol=2e-4)
        assert score.logprob == pytest.approx(sum(score.logprobs))
        assert score.is_greedy == (expected.argmax(-1).tolist() == choice)


def assert_fake_scores(scores, choices):
    """The fake model's logprob of a token is minus its id."""
    assert [score.logprobs for score in scores] == [[-token for token in choice] for choice in choices]


def tokens_run(engine):
    return sum(len(span) for batch in engine.core.runner.batches for span in batch.spans)


@pytest.fixture
def reference(target):
    return lambda tokens: tiny.reference_logprobs(target, tokens)


@pytest.fixture
def long_fake(fake, monkeypatch):
    """Builds a fake engine with a long context, whose prefix cache has these requirements."""

    def build(prefix_cache, **options):
        monkeypatch.setattr("jaxspec.decoding.step.prefix_cache_config", lambda *_: prefix_cache)
        return fake(max_context=2048, **options)

    return build


def test_scores_match_transformers_up_to_one_token_past_the_context(engine, reference):
    prompts = [tiny.prompt(40), tiny.prompt(1), tiny.prompt(tiny.CONTEXT), tiny.prompt(32)]
    greedy = engine().generate(prompts[0], max_tokens=4).token_ids
    choices = [
        [greedy, [*greedy[:3], greedy[3] ^ 1], tiny.prompt(30, 1)],
        [tiny.prompt(tiny.CONTEXT, 2)],
        [[3]],
        CHOICES,
    ]
    results = engine().score(prompts, choices)
    for scores, prompt, its_choices in zip(results, prompts, choices, strict=True):
        assert_match(scores, prompt, its_choices, reference)
    assert [score.is_greedy for score in results[0]] == [True, False, False]
    tiny.assert_no_page_is_held(engine())


@pytest.mark.parametrize("name", cases(FAMILIES, ["assistant"]))
def test_each_family_scores_from_a_shared_prefix_and_leaves_it_fit_for_generation(pair, name, monkeypatch):
    built, options = pair(name), {"chunk_tokens": 64, "depth": 3, "max_batch": 4}
    engine, prompt = jaxspec.Engine(built.target, built.draft, **options), built.spoken(tiny.prompt(101))
    given, clips = built.with_clips(prompt)
    starts, dispatch = [], engine.core.runner.dispatch

    def note_starts(batch):
        starts.extend(running.reused for running in batch.admitted)
        return dispatch(batch)

    monkeypatch.setattr(engine.core.runner, "dispatch", note_starts)
    assert_match(engine.score(given, CHOICES, audio=clips), prompt, CHOICES, built.target_logprobs)
    assert starts == [0, *[64 if clips else 96] * 3]  # A chunk with audio cannot end early.
    tokens = engine.generate(given, audio=clips, max_tokens=1, temperature=0).token_ids
    assert starts[-1] == starts[-2]
    assert tokens == [built.target_logprobs(prompt)[-1].argmax()]
    given, clips = built.with_clips(full := built.spoken(tiny.prompt(engine.max_context - 1, 1)))
    assert_match(engine.score(given, [[8, 9]], audio=clips), full, [[8, 9]], built.target_logprobs)


def test_defaults_the_logprobs_mode_and_a_logits_processor_change_no_score(target, tmp_path, reference):
    folder, prompt = tiny.clone(target, tmp_path), tiny.prompt(9)
    defaults = {"do_sample": True, "temperature": 0.3, "top_k": 2, "repetition_penalty": 2.0, "suppress_tokens": [8]}
    tiny.edit_json(folder / "generation_config.json", **defaults)
    options = {"logprobs_mode": "processed_logprobs", "logits_processor": lambda logits, *_: logits - jnp.inf}
    engine = jaxspec.Engine(folder, None, **tiny.USUAL | options)
    assert_match(engine.score(prompt, [[8, prompt[0]]]), prompt, [[8, prompt[0]]], reference)


@pytest.mark.parametrize("chunk_tokens", [128, 512])
@pytest.mark.parametrize("needs_snapshot", [False, True])
@pytest.mark.parametrize(("lookahead", "lag"), [(0, 0), (0, 2), (3, 2)])
def test_four_choices_run_at_most_a_tenth_more_tokens_than_one(long_fake, lookahead, lag, needs_snapshot, chunk_tokens):
    engine = long_fake(PrefixCacheConfig(lookahead, lag, needs_snapshot), chunk_tokens=chunk_tokens)
    for length in (1000, 992, 993, 994, 995, 1025):  # These lie around the end of a page, and of a chunk.
        engine.core.runner.batches.clear()
        assert_fake_scores(engine.score(tiny.prompt(length, length), CHOICES), CHOICES)
        assert length <= tokens_run(engine) <= 1.1 * length
        tiny.assert_no_page_is_held(engine)


def test_a_chunk_ends_early_only_after_a_whole_row_and_for_enough_savings(long_fake):
    engine = long_fake(PrefixCacheConfig(0, 0, True), chunk_tokens=512)
    engine.core.buckets.packed_width = 64  # A recurrent model has such rows on a GPU.
    for length, choices, first_ends in (1000, CHOICES, 960), (1001, CHOICES[:1], 1001), (600, CHOICES[:2], 600):
        engine.core.runner.batches.clear()
        assert_fake_scores(engine.score(tiny.prompt(length, length), choices), choices)
        assert engine.core.runner.batches[1].spans[0] == range(512, first_ends)


def test_the_head_scores_only_chunks_with_a_continuation_and_a_later_call_reuses_the_prompt(fake, monkeypatch):
    engine, scored, score_prompt = fake(), [], FakeRunner.score_prompt

    def note_span(runner, *args, **static):
        scored.append(runner.batches[-1].spans[0])
        return score_prompt(runner, *args, **static)

    monkeypatch.setattr(FakeRunner, "score_prompt", note_span)
    engine.score(tiny.prompt(64), [[1, 2]])
    assert (scored, tokens_run(engine)) == ([range(48, 64), range(64, 65)], 65)
    assert_fake_scores(engine.score(tiny.prompt(64), [[1, 2]]), [[1, 2]])
    assert tokens_run(engine) == 65 + 17


def test_a_preempted_request_gets_each_logprob_once(fake):
    engine, choice = fake(depth=0, cache_tokens=128), tiny.prompt(100, 1)
    stream = engine.stream(tiny.prompt(13, 2), max_tokens=20)
    tokens = next(stream).token_ids
    assert_fake_scores(engine.score(tiny.prompt(5), [choice]), [choice])
    assert sum(bool(one.request.continuation) for batch in engine.core.runner.batches for one in batch.admitted) == 2
    assert tokens + [token for piece in stream for token in piece.token_ids] == continuation(tiny.prompt(13, 2), 20)


def test_nan_logits_raise_and_leave_the_engine_usable(target, tmp_path, reference):
    folder = tiny.clone(target, tmp_path)
    tiny.edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][8].fill_(np.nan))
    engine = jaxspec.Engine(folder, None, **tiny.USUAL)
    with pytest.raises(jaxspec.JaxspecError, match=r"^Prompt 0: Continuation 1: The model's logits held a NaN"):
        engine.score([[1, 2]], [CHOICES])
    assert_match(engine.score([1, 2], CHOICES[2:]), [1, 2], CHOICES[2:], reference)


def test_a_device_error_raises(fake, monkeypatch):
    def fail(*args, **static):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(FakeRunner, "score_prompt", fail)
    with pytest.raises(jaxspec.JaxspecError, match=r"^Continuation 0: The device could not run it: RESOURCE"):
        fake().score([1], [[2]])


def test_text_and_chats_are_tokenized_as_for_generation(fake):
    engine, chat = fake(), [{"role": "user", "content": "</s>"}]
    (score,) = engine.score("a", [" é</s>"])
    assert score.token_ids == [*engine.tokenizer.encode(" é"), tiny.EOS]
    assert dataclasses.astuple(score) == dataclasses.astuple(engine.score("a", np.array([score.token_ids]))[0])
    for sanitizes in (True, False):
        engine.score(chat, ["b"], sanitize_control_tokens=sanitizes)
        assert (tiny.EOS in engine.core.runner.batches[-1].rows[0].request.prompt) != sanitizes
    assert (engine.score("a", []), engine.score([], []), engine.score(["a"], [[]])) == ([], [], [[]])


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("a", " b", ["▁b"]),
        ("b", "b", ["b"]),  # On its own, the text would be "▁b".
        ("a", "b", ["b"]),  # The joined text is the one token "▁ab".
        ("a ", "b", ["b"]),
        ("a\n", "\n", ["\n"]),  # This text merges with the first separator too.
    ],
)
def test_a_continuation_gains_no_space_and_takes_nothing_from_the_prompt(prompt, text, expected):
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b"), ("\n", "\n")]
    pieces = ["▁", "a", "b", "\n", *map("".join, merges)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    tokens = continuations.encode(text, tokenizer.encode(prompt), tokenizer, len(pieces), None, 99)
    assert tokenizer.convert_ids_to_tokens(tokens) == expected


@pytest.mark.parametrize(
    ("prompt", "choices", "message"),
    [
        ("a", "b", "must be a list, even if there is only one"),
        ("a", [1, 2], "^Continuation 0: A continuation is a string or a list of token ids, not 1"),
        ("a", ["b", ""], "^Continuation 1: It is empty"),
        (["a", "b"], [["c"], [[]]], "^Prompt 1: Continuation 0: It is empty"),
        (["a", "b"], ["c", "d"], "^Prompt 0: The continuations must be a list"),
        (["a", "b"], [["c"]], "Each of the 2 prompts needs a list of continuations"),
        ("", ["b"], "The prompt is empty"),
        ("a", [[1, tiny.VOCAB]], "Token 1 is 270"),
        ("a", ["\ud800"], "not valid Unicode"),
        ([1] * 100, [[2] * 30], "need 129 positions, but max_context is 128"),
        ([1] * 60, [[2] * 6], "need 65 positions, but cache_tokens is 64"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(fake, prompt, choices, message):
    engine = fake(cache_tokens=64)
    with pytest.raises(PromptError, match=message):
        engine.score(prompt, choices)
    assert not engine.core.runner.batches


def test_a_sampling_option_is_refused(fake):
    with pytest.raises(OptionError, match="Unknown option 'temperature'"):
        fake().score("a", ["b"], temperature=0.5)
