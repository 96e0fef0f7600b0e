"""Where output ends: stop tokens, stop strings, length limits and NaN."""

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import jaxspec
from jaxspec.engine.detokenizer import Detokenizer
from tests.conftest import cases
from tests.support import tiny

DEPTH = 4
PROMPT = tiny.prompt(13, seed=1)
TEXT = "a😀b漢c END!"


@pytest.fixture(scope="module")
def plain_tokens(engine):
    tokens = engine().generate(PROMPT, max_tokens=20).token_ids
    assert len(set(tokens[: DEPTH + 3])) == DEPTH + 3
    return tokens


@pytest.mark.parametrize("length", range(1, DEPTH + 4))
def test_eos_inside_an_accepted_draft_ends_the_output_there(tmp_path, target, plain_tokens, length):
    folder = tiny.clone(target, tmp_path)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[269, plain_tokens[length - 1]])
    oracle = tiny.scripted(folder, [PROMPT + plain_tokens], None)
    out = oracle.generate(PROMPT, logprobs=1)
    assert (out.token_ids, out.finish_reason) == (plain_tokens[:length], "stop")
    assert len(out.logprobs) == len(out.top_logprobs) == 1 + sum(out.stats.tokens_by_step) == length
    assert out.stats.accepted == out.stats.drafted
    assert out.text == oracle.tokenizer.decode(plain_tokens[: length - 1], skip_special_tokens=True)
    assert [token for piece in oracle.stream(PROMPT) for token in piece.token_ids] == out.token_ids
    assert oracle.generate(PROMPT, ignore_eos=True, max_tokens=20).token_ids == plain_tokens


@pytest.mark.parametrize("right_for", [0, 2, None])
def test_max_tokens_cuts_a_step_short(target, plain_tokens, right_for):
    engine = tiny.scripted(target, [PROMPT + plain_tokens], right_for)
    for count in range(1, 2 * DEPTH + 3):
        out = engine.generate(PROMPT, max_tokens=count)
        assert (out.token_ids, out.finish_reason) == (plain_tokens[:count], "length")


@pytest.mark.parametrize("drafter", cases(["ngram", "model", "oracle"], ["model"]))
@pytest.mark.parametrize("limit", cases([48, 50], [48]))
def test_a_request_at_the_context_limit_does_not_disturb_its_batch(engine, target, drafter, limit):
    neighbour = engine().generate(PROMPT, max_tokens=limit - len(PROMPT), logprobs=1)
    for room in range(1, DEPTH + 2):
        prompt = ([1, 2] * limit)[: limit - room]
        expected = engine().generate(prompt, max_tokens=room, logprobs=1)
        if drafter == "oracle":
            scripts = [PROMPT + neighbour.token_ids, prompt + expected.token_ids]
            speculative = tiny.scripted(target, scripts, None, max_context=limit)
        else:
            speculative = engine(drafter, max_context=limit)
        outs = speculative.generate([prompt, PROMPT], max_tokens=99, logprobs=1)
        assert outs[0].finish_reason == "length"
        tiny.assert_same(outs[0], expected)
        tiny.assert_same(outs[1], neighbour)


@pytest.mark.parametrize("right_for", [0, None])
def test_min_tokens_delays_eos(tmp_path, target, right_for):
    folder = tiny.clone(target, tmp_path)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=tiny.EOS)
    plain, prefers_eos = jaxspec.Engine(folder, None, chunk_tokens=16), {"logit_bias": {tiny.EOS: 100}}
    assert plain.generate(PROMPT, **prefers_eos).token_ids == [tiny.EOS]
    expected = plain.generate(PROMPT, min_tokens=6, **prefers_eos)
    assert expected.token_ids.index(tiny.EOS) == 6
    speculative = tiny.scripted(folder, [PROMPT + expected.token_ids], right_for)
    tiny.assert_same(speculative.generate(PROMPT, min_tokens=6, **prefers_eos), expected)


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """Builds engines that answer ">" with TEXT, a byte per token and right_for + 1 tokens per step."""
    script = [*tiny.tokenizer().encode(">" + TEXT), tiny.EOS]
    folder = tiny.save(tiny.chain(script), tmp_path_factory.mktemp("reciter"))
    return lambda right_for: tiny.scripted(folder, [script], right_for)


@pytest.mark.parametrize("right_for", range(DEPTH + 1))
@pytest.mark.parametrize(
    ("options", "text", "through"),
    [
        ({}, TEXT, TEXT + "."),
        ({"stop": " END"}, "a😀b漢c", "a😀b漢c END"),
        ({"stop": ["END", "b漢"]}, "a😀", "a😀b漢"),
        ({"stop": ["漢", "😀b漢"]}, "a", "a😀b漢"),
        ({"stop": "a"}, "", "a"),
        ({"stop": "END?"}, TEXT, TEXT + "."),
        ({"stop": ["b", "N"], "min_tokens": 7}, "a😀b漢c E", "a😀b漢c EN"),
    ],
)
def test_stop_strings_and_characters_that_straddle_steps(reciter, right_for, options, text, through):
    engine = reciter(right_for)
    out, pieces = engine.generate(">", logprobs=0, **options), list(engine.stream(">", **options))
    assert (out.text, out.finish_reason) == (text, "stop")
    assert len(out.token_ids) == len(out.logprobs) == 1 + sum(out.stats.tokens_by_step) == len(through.encode())
    assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text == text
    assert [token for piece in pieces for token in piece.token_ids] == out.token_ids
    tiny.assert_no_page_is_held(engine)


def test_output_cut_inside_a_character_decodes_as_the_tokenizer_does(reciter):
    assert reciter(None).generate(">", max_tokens=3).text == "a\ufffd"


def test_a_sentencepiece_tokenizer_keeps_the_first_space():
    pieces = ["▁Hello", "▁world", "<0xC3>", "<0xA9>", "</s>"]
    core = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, "</s>"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    text = Detokenizer(tokenizer, [" Hello"], prompt=[0, 2, 3])
    for token in (1, 2, 3, 4, 4, 1, 0):
        text.add(token, may_stop=True)
    assert (text.text, text.stopped) == (" worldé world", True)


def poisoned(folder, tmp_path, tensor, index):
    copy = tiny.clone(folder, tmp_path)
    tiny.edit_tensors(copy, lambda tensors: tensors[tensor][index].fill_(torch.nan))
    return copy


@pytest.mark.parametrize("kernels", cases(["auto", "xla", "pallas-interpret"], ["auto"]))
@pytest.mark.parametrize("options", [{}, {"logprobs": 1, "temperature": 1e-4, "top_p": 0.9}], ids=["fused", "full"])
def test_nan_logits_end_only_that_request(tmp_path, engine, target, plain_tokens, kernels, options):
    folder = poisoned(target, tmp_path, "model.embed_tokens.weight", plain_tokens[2])
    healthy = engine().generate([1, 2, 3], max_tokens=12).token_ids
    assert plain_tokens[2] not in healthy
    scripts = [PROMPT + plain_tokens, [1, 2, 3, *healthy]]
    speculative = tiny.scripted(folder, scripts, None, kernels=kernels, max_batch=2, cache_tokens=64)
    # The last request inherits pages full of NaN.
    outs = speculative.generate([PROMPT, [1, 2, 3], [4, plain_tokens[2], 4], [1, 2, 3]], max_tokens=12, **options)
    assert [out.token_ids for out in outs] == [plain_tokens[:3], healthy, [], healthy]
    assert [out.finish_reason for out in outs] == ["error", "length", "error", "length"]
    assert all(np.isfinite(out.logprobs or []).all() for out in outs)


def test_nan_behind_a_rejected_draft_is_harmless(tmp_path, target, plain_tokens):
    assert 269 not in plain_tokens
    folder = poisoned(target, tmp_path, "model.embed_tokens.weight", 269)
    out = tiny.scripted(folder, [PROMPT + [269] * 30], None).generate(PROMPT, max_tokens=20)
    assert (out.token_ids, out.finish_reason) == (plain_tokens, "length")


@pytest.mark.parametrize("logprobs", [None, 1])
def test_nan_in_the_drafter_only_lowers_acceptance(tmp_path, engine, draft, logprobs):
    broken = engine(poisoned(draft, tmp_path, "model.layers.0.mlp.up_proj.weight", 0))
    out = broken.generate(PROMPT, max_tokens=20, logprobs=logprobs)
    tiny.assert_same(out, engine().generate(PROMPT, max_tokens=20, logprobs=logprobs))
    assert out.stats.tokens_per_step == 1


def test_banning_every_token_is_an_error(engine):
    out = engine().generate(PROMPT, logit_bias=dict.fromkeys(range(tiny.VOCAB), -np.inf))
    assert (out.token_ids, out.finish_reason) == ([], "error")
