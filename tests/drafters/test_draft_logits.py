"""Compares every drafter's logits with an independent oracle.

Comparing outputs would not do, because a broken drafter gives the same output, only more slowly.
"""

import functools
import itertools
import json

import numpy as np
import pytest

import jaxspec
from jaxspec.decoding import programs
from jaxspec.drafters.base import Verified
from jaxspec.scheduler.depth import DepthController
from tests.conftest import cases
from tests.oracles import eagle3
from tests.support import pairs, tiny
from tests.support.steering import check_draft_logits, steering

WITH_ORACLE = [name for name in pairs.PAIRS if name not in ("ngram", "self", "eagle3")]
ONE_OF_EACH = ["model", "mtp", "assistant", "dflash", "speculators eagle3-qwen3", "speech"]
SEQUENTIAL = ["dspark, rnn", "dflash2"]
RUN_IN_CI = ONE_OF_EACH[:5] + SEQUENTIAL


@pytest.fixture(autouse=True)
def _release_executables_after_each_test():
    yield
    programs.jitted.cache_clear()


@pytest.mark.parametrize("name", cases(WITH_ORACLE, RUN_IN_CI))
def test_draft_logits_match_after_accepted_and_rejected_drafts(pair, name):
    check_draft_logits(pair(name))


def qwen2_eagle3(folder, taps=(0, 1, 2), **options):
    target = tiny.save(tiny.model("qwen2", num_hidden_layers=3), folder / "target")
    draft = eagle3.save_eagle3(folder / "draft", target, **options)
    return pairs.Pair(target, draft, functools.partial(eagle3.eagle3_logits, draft, target, taps))


def speculators_dflash_on_gemma4(folder):
    """speculators trains on the target's embedding as it is stored, and saves the draft without it."""
    original = pairs.original_dflash(folder, "gemma4", input_embedding_scale=1.0)
    layers = tiny.read_json((draft := tiny.clone(original.draft, folder)) / "config.json")
    del layers["input_embedding_scale"]
    fields = {"speculators_model_type": "dflash", "block_size": layers.pop("block_size")}
    own = layers.pop("dflash_config")
    fields |= {"mask_token_id": own["mask_token_id"], "aux_hidden_state_layer_ids": [1, 3]}
    (draft / "config.json").write_text(json.dumps(fields | {"transformer_layer_config": layers}))
    return original._replace(draft=draft)


SCALED = {"mask_token_id": 3, "layer_ids": [1, 3], "input_embedding_scale": 2.5, "output_multiplier": 0.6}
# These drafts differ from those of `pairs.PAIRS` only in how their files are read, so no other test needs them.
VARIANTS = {
    "dflash, gemma4": functools.partial(pairs.original_dflash, family="gemma4"),
    "dflash, gemma4, scales and its own cap": functools.partial(
        pairs.original_dflash, family="gemma4", dflash_config=SCALED, final_logit_softcapping=1.5
    ),
    "dflash, granite": functools.partial(pairs.original_dflash, family="granite"),
    "dflash2, granite": functools.partial(pairs.original_dflash2, family="granite"),
    "dflash, gemma4, speculators": speculators_dflash_on_gemma4,
    "dspark, from row 1, reads the embedding": functools.partial(
        pairs.original_dspark, markov_head_type="rnn", sample_from_anchor=False, target_layer_ids=[-1, 1]
    ),
    "dflash2, gemma4, from row 0, as save_pretrained names it": functools.partial(
        pairs.original_dflash2, family="gemma4", suffix=".weight", sample_from_anchor=True
    ),
    "eagle3, up to the final norm": functools.partial(
        qwen2_eagle3, taps=(1, 2, 3), eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    ),
    "eagle3, qwen2, no head": functools.partial(qwen2_eagle3, eagle_config={"layer_ids": [0, 1, 2]}),
}


@pytest.mark.parametrize("name", cases(VARIANTS, ["dflash, gemma4, scales and its own cap"]))
def test_draft_logits_match_for_other_config_fields_and_targets(tmp_path, name):
    check_draft_logits(VARIANTS[name](tmp_path), prompts=[tiny.prompt(20)])


def test_the_eagle3_oracle_gives_the_stored_logits_of_speculators(pair):
    stored = pair("eagle3, original")
    layers = tiny.read_json(stored.target / "config.json")["num_hidden_layers"]
    for depth in range(3):
        tokens, drafts = stored.script[:40], stored.script[40 : 40 + depth]
        actual = eagle3.eagle3_logits(stored.draft, stored.target, [2, layers // 2, layers - 3], tokens, drafts)
        np.testing.assert_allclose(actual, stored.oracle(tokens, drafts), atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options", [{"chunk_tokens": 20}, {"kernels": "xla"}, {"kernels": "pallas-interpret"}], ids=str
)
@pytest.mark.parametrize("name", [*ONE_OF_EACH, *SEQUENTIAL, "mtp, mimo, three steps", "speculators dflash-sliding"])
def test_draft_logits_match_with_other_chunk_sizes_and_kernels(pair, name, options):
    check_draft_logits(pair(name), **options)


@pytest.mark.parametrize("name", cases([*ONE_OF_EACH[:4], "mtp, mimo, three steps", "trained head"], ["mtp"]))
def test_draft_logits_match_after_steps_of_depth_0(monkeypatch, pair, name):
    depths, build = itertools.cycle([3, 3, 0]), jaxspec.Engine
    monkeypatch.setattr("jaxspec.scheduler.depth.CANDIDATE_DEPTHS", (0, 3))
    monkeypatch.setattr(DepthController, "choose", lambda self, *args: self.deepest and next(depths))
    monkeypatch.setattr(jaxspec, "Engine", lambda *args, **options: build(*args, **options | {"depth": "auto"}))
    outs = check_draft_logits(pair(name), max_batch=1, prompts=[tiny.prompt(20)], max_tokens=90)
    assert len(outs[0].stats.tokens_by_step) > outs[0].stats.drafted[0] + 5


WITH_PREFIX_CACHING = [
    *ONE_OF_EACH,
    "recurrent model",
    "mtp, mimo, three steps",
    "mtp, two steps, tied",
    "dflash, sliding",
]
WITH_PREFIX_CACHING += ["trained head"]


@pytest.mark.parametrize("name", cases(WITH_PREFIX_CACHING, ["mtp, two steps, tied"]))
def test_draft_logits_match_after_a_reused_prefix(pair, name):
    """The last prompt has only 3 tokens after the reused prefix, which is the greatest `lookahead` of these heads."""
    prefix = pair(name).script or tiny.prompt(50)
    prompts = [prefix[:37]] * 2 if pair(name).script else [prefix, [*prefix[:40], 1, 2, 3], prefix[:35]]
    outs = check_draft_logits(pair(name), prompts=prompts, chunk_tokens=16, max_batch=4, cache_tokens=256)
    assert [out.stats.reused_tokens for out in outs] == [0, *[32] * (len(prompts) - 1)]


SHARDED = [*WITH_PREFIX_CACHING, "mtp, moe", "mtp, nemotron, latent, two long steps", "assistant, 26b, untied"]
SHARDED += ["assistant, 31b, no centroids", *SEQUENTIAL, "speculators dspark-vanilla"]


@pytest.mark.parametrize("name", cases(SHARDED, ["model"]))
def test_tokens_and_draft_logits_match_on_several_devices(pair, name):
    has_two_or_six_heads = any(word in name for word in ("speculators", "speech", "nemotron"))
    check_draft_logits(pair(name), tensor_parallel=2 if has_two_or_six_heads else 4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("depth", "chunk_tokens"), [(1, 7), (2, 1), (5, 2)])
def test_a_three_step_mtp_head_matches_at_other_depths_and_with_short_chunks(pair, depth, chunk_tokens):
    check_draft_logits(pair("mtp, mimo, three steps"), depth, chunk_tokens=chunk_tokens)


@pytest.mark.exhaustive
def test_the_assistants_wider_window_fits_in_a_full_ring_buffer(tmp_path):
    """A window of 12 and a pass of 4 tokens fill the target's one-page ring buffer exactly."""
    check_draft_logits(pairs.assistant(tmp_path, "e2b", sliding_window=12), chunk_tokens=4)


def test_the_comparison_fails_for_a_draft_that_reads_other_layers(tmp_path):
    pair = pairs.original_eagle3(tmp_path, "eagle3-plain", eagle_aux_hidden_state_layer_ids=[2, 3, 5])
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_draft_logits(pair)


@pytest.mark.exhaustive
def test_the_comparison_fails_for_a_draft_that_gets_placeholders_in_place_of_audio(monkeypatch, pair):
    def without_audio(*args, **fields):
        return Verified(*args, **fields)._replace(following_audio=None)

    monkeypatch.setattr("jaxspec.decoding.step.Verified", without_audio)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_draft_logits(pair("speech"))


def test_the_nemotron_head_matches_the_stored_logits_of_nemo_automodel():
    folder = pairs.FIXTURES.parent / "automodel"
    expected = np.load(folder / "expected.npz")
    tokens, lengths = expected["tokens"].tolist(), (1, 17, 38)
    with steering([tokens]) as calls:
        engine = jaxspec.Engine(folder, depth=1, chunk_tokens=16, max_batch=1, quantize="none")
    for length in lengths:  # The bias makes prefill choose the stored token.
        engine.generate(tokens[:length], max_tokens=3, logit_bias={tokens[length]: 100})
    first = [next(call for call in calls if call.tokens == tokens[: length + 1]) for length in lengths]
    np.testing.assert_allclose([call.logits for call in first], expected["logits"][np.array(lengths) - 1], atol=1e-4)
