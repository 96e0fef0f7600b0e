"""Checks that drafters load from their checkpoint formats, and that unusable ones are refused."""

import numpy as np
import pytest
import torch

import jaxspec
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.files.source import Source
from jaxspec.distributed.devices import Devices
from jaxspec.drafters.mtp import MTP
from jaxspec.drafters.ngram import NGram
from jaxspec.errors import JaxspecWarning
from jaxspec.loader import Loader
from jaxspec.ops.kernels import XLA
from tests.conftest import cases
from tests.oracles import dflash, dflash2, eagle3, gemma4, qwen
from tests.support import tiny
from tests.support.checkpoints import assert_same_engine, fake_hub

EAGLE3, SPECULATORS_DFLASH = "speculators eagle3-llama", "speculators dflash-qwen3"
EVERY_FORMAT = [
    "mtp",
    "mtp, moe",
    "mtp, mimo",
    "mtp, nemotron",
    "assistant",
    "dflash",
    "eagle3, original",
    EAGLE3,
    SPECULATORS_DFLASH,
    *cases(["speculators dspark-rnn-from-row-1", "speculators dflash2-anchor"], []),
]


def load(target, draft):
    return Loader(None, "auto", XLA, Devices(), "cpu").drafter(draft, Checkpoint(Source(target, None, "model")), 4)[0]


@pytest.fixture
def copied(pair, tmp_path):
    """Returns a function that gives a pair's target, its draft, and an editable copy of the drafter's folder."""

    def copy(name):
        target, draft = pair(name)[:2]
        folder = tiny.clone(target if draft == "mtp" else draft, tmp_path)
        return (folder, "mtp", folder) if draft == "mtp" else (target, folder, folder)

    return copy


def test_auto_chooses_the_mtp_head_if_there_is_one_and_ngram_otherwise(pair, tmp_path):
    assert [type(load(pair(name).target, "auto")) for name in ("mtp", "mtp, mimo", "assistant")] == [MTP, MTP, NGram]
    assert isinstance(load(qwen.save_qwen3_5(tmp_path, steps=0), "auto"), NGram)


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: qwen.save_qwen3_5(folder, steps=0),
        lambda folder: qwen.save_mimo(folder, steps=0),
        lambda folder: gemma4.save_gemma4(folder, "e2b"),
        lambda folder: tiny.save(tiny.model(), folder),
    ],
    ids=["qwen3.5 saved without it", "mimo", "gemma4", "llama"],
)
def test_mtp_is_refused_for_a_checkpoint_with_no_head(tmp_path, assert_refused, save):
    assert_refused(save(tmp_path), "has no MTP head", draft="mtp")


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_the_error_names_a_tensor_that_is_missing_or_has_the_wrong_shape(copied, name):
    target, draft, folder = copied(name)
    all_tensors, original = {}, (folder / "model.safetensors").read_bytes()
    tiny.edit_tensors(folder, all_tensors.update)
    own = [tensor for tensor in all_tensors if (draft != "mtp" or "mtp" in tensor) and tensor != "t2d"]
    assert len(own) > 10
    for tensor in own:
        edits = {"is ": lambda tensors, tensor=tensor: tensors.update({tensor: torch.cat([all_tensors[tensor]] * 2)})}
        # A draft with no embedding uses the target's, and so does one with a full vocabulary and no LM head.
        if tensor != "embed_tokens.weight" and (name, tensor) != ("eagle3, original", "lm_head.weight"):
            edits["lacks"] = lambda tensors, tensor=tensor: tensors.pop(tensor)
        for fault, edit in edits.items():
            (folder / "model.safetensors").write_bytes(original)
            tiny.edit_tensors(folder, edit)
            with pytest.raises(jaxspec.JaxspecError, match=f"{tensor} is " if fault == "is " else f"lacks {tensor}"):
                load(target, draft)


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_the_error_names_an_unexpected_tensor(copied, assert_refused, name):
    target, draft, folder = copied(name)
    extra = {"mtp, mimo": "model.mtp_layers.0."}.get(name, "mtp." if draft == "mtp" else "") + "markov.weight"
    tiny.edit_tensors(folder, lambda tensors: tensors.update({extra: torch.ones(2)}))
    assert_refused(target, f"holds {extra}", draft=draft)


def test_a_broken_mtp_head_is_an_error_for_auto_but_not_for_ngram(copied, assert_refused):
    folder = copied("mtp")[0]
    tiny.edit_tensors(folder, lambda tensors: tensors.pop("mtp.fc.weight"))
    assert_refused(folder, "lacks mtp.fc.weight")
    assert jaxspec.Engine(folder, "ngram").depth == "auto"


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("assistant", lambda ids: ids.clamp(max=268), "token_ordering .* distinct token ids from 0 to 269"),
        ("assistant", lambda ids: ids + 1, "token_ordering .* distinct"),
        ("assistant", lambda ids: ids.float(), "token_ordering .* F32"),
        (EAGLE3, lambda offsets: offsets + torch.arange(40), "d2t .* from 0 to 95"),
        (EAGLE3, lambda offsets: offsets.bfloat16(), "d2t .* BF16"),
    ],
)
def test_invalid_token_id_tensors_are_refused(copied, assert_refused, name, edit, message):
    target, draft, _ = copied(name)
    ids = "d2t" if name == EAGLE3 else "masked_embedding.token_ordering"
    tiny.edit_tensors(draft, lambda tensors: tensors.update({ids: edit(tensors[ids])}))
    assert_refused(target, message, draft=draft)


@pytest.mark.parametrize(
    ("draft_of", "save_target", "message"),
    [
        (
            "dflash",
            lambda f: tiny.save(tiny.model(num_hidden_layers=3, hidden_size=64), f),
            "hidden size is 48, not 64",
        ),
        ("dflash", lambda f: tiny.save(tiny.model(num_hidden_layers=3, vocab_size=300), f), "size is 270, not 300"),
        ("dflash", lambda f: tiny.save(tiny.model(num_hidden_layers=4), f), "layers is 3, not 4"),
        ("eagle3", lambda f: tiny.save(tiny.model("qwen3", hidden_size=32), f), r"\[1, 2, 3\], but the target has 2"),
        ("assistant", lambda f: tiny.save(tiny.model(), f), "family is gemma4_text, not llama"),
        ("assistant", lambda f: gemma4.save_gemma4(f, "e2b", hidden_size=64), "hidden size is 48, not 64"),
        ("assistant", lambda f: gemma4.save_gemma4(f, "e2b", global_head_dim=64), "head size is 32, not 64"),
        ("assistant", lambda f: gemma4.save_gemma4(f, "e2b", sliding_window=16), "window is 8, not 16"),
        ("assistant", lambda f: gemma4.save_gemma4(f, "e2b", rope_parameters=None), "sliding_attention RoPE"),
    ],
)
def test_a_draft_made_for_another_target_is_refused(pair, tmp_path, assert_refused, draft_of, save_target, message):
    assert_refused(save_target(tmp_path), f"made for another target .*{message}", draft=pair(draft_of).draft)


SETTINGS = {"mask_token_id": 3, "target_layer_ids": [0, 1]}
DFLASH2 = SETTINGS | dflash2.SETTINGS | {"block_size": 8}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("dflash", {"dflash_config": SETTINGS | {"attention_sink_bias": True}}, "attention_sink_bias"),
        ("dflash", {"dflash_config": SETTINGS | {"use_swa": True}}, "use_swa"),
        ("dflash", {"dflash_config": SETTINGS | {"attention_value_scale": 0.7}}, "attention_value_scale"),
        ("dflash", {"dflash_config": SETTINGS | {"mask_token_id": 270}}, "mask_token_id"),
        ("dflash", {"dflash_config": SETTINGS | {"target_layer_ids": [0, 2]}}, r"layers \[1, 3\]"),
        ("dflash", {"dflash_config": SETTINGS | {"target_layer_ids": "all"}}, "list of integers"),
        ("dflash", {"is_neox_style": False}, "is_neox_style"),
        ("dflash", {"dflash_config": [1]}, "dflash_config must be a block"),
        ("dflash", {"logit_scale": 0.5}, "logit_scale"),
        ("dflash", {"add_swa_attention_sink_bias": True}, "add_swa_attention_sink_bias"),
        ("dflash", {"output_multiplier": "2"}, "output_multiplier must be a positive number"),
        ("dflash", {"is_causal": "false"}, "is_causal must be true or false"),
        (EAGLE3, {"norm_before_residual": "false"}, "norm_before_residual must be true or false"),
        ("eagle3, original", {"is_causal": False}, "is_causal"),
        ("dflash", {"block_size": ...}, "block_size"),
        ("dflash", {"hidden_act": "gelu"}, "gelu"),
        ("dflash", {"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ("dflash", {"architectures": ["DSparkDraftModel"]}, "DSparkDraftModel"),
        ("dflash", {"quantization_config": {"quant_method": "hqq"}}, "hqq.*quantization_config"),
        (SPECULATORS_DFLASH, {"transformer_layer_config": ...}, "lacks 'transformer_layer_config'"),
        (SPECULATORS_DFLASH, {"speculators_model_type": "dflash2", "conv_group_size": 8}, "reduced vocabulary"),
        ("dspark", {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel.* Only Qwen3DSparkModel"),
        ("dspark", {"dflash_config": {"markov_rank": 32}}, "dflash_config"),
        ("dspark", {"spec_config": {"markov_rank": 32}}, "spec_config"),
        ("dspark", {"model_type": "deepseek_v4"}, "its layers are 'deepseek_v4'"),
        ("dspark", {"markov_head_type": "lstm"}, "markov_head_type must be one of vanilla, gated, rnn, not 'lstm'"),
        ("dspark", {"markov_head_type": "gated"}, "lacks markov_head.gate_proj.bias"),
        ("dspark", {"markov_rank": ...}, "markov_rank must be from 0"),
        ("dspark", {"markov_rank": 0}, "confidence_head_with_markov needs a markov_rank"),
        ("dspark", {"enable_confidence_head": False}, "holds confidence_head.proj.bias"),
        ("dspark", {"target_layer_ids": ...}, "lacks target_layer_ids"),
        ("dspark", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 8}, "sliding-window layers"),
        ("dflash2", {"dflash_config": DFLASH2 | {"conv_group_size": 5}}, r"conv_group_size \(5\) must divide"),
        ("dflash2", {"dflash_config": DFLASH2 | {"conv_kernel_size": 9}}, "conv_kernel_size must be from 1 to 8"),
        ("dflash2", {"dflash_config": DFLASH2 | {"selector_top_k": None}}, "selector_top_k must be from 1 to 270"),
        ("dflash2", {"dflash_config": DFLASH2 | {"use_swa": True}}, "use_swa"),
        ("dflash2", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 7}, "below the block_size"),
        ("dflash2", {"architectures": ["DFlashDraftModel"]}, "holds candidate_selector"),
        (EAGLE3, {"speculators_model_type": "peagle"}, "'peagle'"),
        ("eagle3, original", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ("eagle3, original", {"model_type": "deepseek_v3"}, "deepseek_v3"),
    ],
)
def test_an_unsupported_draft_variant_is_refused(copied, assert_refused, name, fields, message):
    target, draft, _ = copied(name)
    tiny.edit_json(draft / "config.json", **fields)
    assert_refused(target, message, draft=draft)


@pytest.mark.parametrize(
    ("name", "fields", "taps"),
    [
        ("eagle3, original", {"eagle_config": {"layer_ids": [1, 2, 4]}}, (1, 2, 4)),
        ("eagle3, original", {"target_layer_ids": [1, 2, 4]}, (2, 3, 5)),
        ("dflash", {"dflash_config": {"mask_token_id": 3, "layer_ids": [0, 2]}}, (0, 2)),
        ("dflash", {"dflash_config": {"mask_token_id": 3}, "eagle_aux_hidden_state_layer_ids": [0, 2]}, (0, 2)),
    ],
)
def test_each_field_that_vllm_reads_selects_the_target_layers(copied, name, fields, taps):
    target, draft, _ = copied(name)
    tiny.edit_json(draft / "config.json", **fields)
    assert load(target, draft).taps == taps


def first_attention(drafter):
    return drafter.layers[0].mixer.config


@pytest.mark.parametrize(
    ("name", "fields", "message", "holds"),
    [
        (EAGLE3, {"norm_before_residual": ...}, "residual. It is taken as false", lambda d: not d.norm_before_residual),
        (
            "speculators dflash-sliding",
            {"sliding_window_non_causal": ...},
            "non_causal. It is taken as false",
            lambda d: first_attention(d).causal,
        ),
        (
            "speculators dspark-vanilla",
            {"sample_from_anchor": ...},
            "sample_from_anchor. It is taken as false",
            lambda d: d.max_depth == 3,
        ),
        (
            "dflash",
            {"dflash_config": SETTINGS | {"layer_ids": [0, 1]}},
            "other layers in dflash_config.layer_ids than in dflash_config.target_layer_ids",
            lambda d: d.taps == (1, 2),
        ),
        ("dflash", {"dflash_config": SETTINGS | {"block_size": 4}}, "both 4 and 8", lambda d: d.block_size == 4),
        ("eagle3, original", {"rope_theta": 9.0}, "rope_theta to 9.0", lambda d: first_attention(d).rotary.base == 500),
    ],
)
def test_a_warning_says_what_was_taken_from_an_ambiguous_config(copied, name, fields, message, holds):
    target, draft, _ = copied(name)
    tiny.edit_json(draft / "config.json", **fields)
    with pytest.warns(JaxspecWarning, match=message) as caught:
        assert holds(load(target, draft))
    assert len(caught) == 1


def test_an_absent_switch_that_changes_nothing_gives_no_warning(copied):
    target, draft, _ = copied(SPECULATORS_DFLASH)
    tiny.edit_json(draft / "config.json", sliding_window_non_causal=...)
    assert not first_attention(load(target, draft)).causal


def test_a_speculators_dflash2_is_not_causal_by_default(copied):
    target, draft, _ = copied("speculators dflash2-sliding")
    tiny.edit_json(draft / "config.json", sliding_window_non_causal=...)
    assert not first_attention(load(target, draft)).causal


def test_is_causal_is_read_from_the_layer_config_of_speculators(copied):
    target, draft, _ = copied(SPECULATORS_DFLASH)
    layers = tiny.read_json(draft / "config.json")["transformer_layer_config"]
    tiny.edit_json(draft / "config.json", transformer_layer_config=layers | {"is_causal": True})
    assert first_attention(load(target, draft)).causal


@pytest.mark.parametrize("fields", [{"model_type": "qwen2"}, {"model_type": "qwen3"}, {"attention_bias": True}])
def test_an_eagle3_drafts_tensors_decide_its_biases_and_norms(pair, copied, tmp_path, fields):
    target, draft, _ = copied("eagle3, original")
    tiny.edit_json(draft / "config.json", **fields)
    jaxspec.convert_checkpoint(target, tmp_path / "out", draft)
    assert_same_engine(target, tmp_path / "out", pair("eagle3, original").draft)


def test_drafts_that_borrow_from_the_target_survive_conversion(tmp_path):
    qwen2 = tiny.save(tiny.model("qwen2", num_hidden_layers=4), tmp_path / "qwen2")
    gemma = gemma4.save_gemma4(tmp_path / "gemma", "31b")
    headless = eagle3.save_eagle3(tmp_path / "eagle3", qwen2)
    for target, draft in (qwen2, headless), (gemma, dflash.save_dflash(tmp_path / "dflash", gemma)):
        assert_same_engine(target, jaxspec.convert_checkpoint(target, target.with_suffix(".out"), draft).out, draft)
    with pytest.raises(jaxspec.JaxspecError, match="expects the target's to be scaled"):
        load(gemma, headless)


def test_a_mask_embedding_file_is_refused_and_never_opened(copied, assert_refused):
    target, draft, _ = copied("dflash")
    (draft / "mask_embedding.pt").write_text("not a tensor")
    assert_refused(target, "mask_embedding.pt", draft=draft)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda f: gemma4.save_gemma4(f, "31b", use_bidirectional_attention="all"), "use_bidirectional_attention"),
        (lambda f: gemma4.save_gemma4(f, "31b", hidden_activation="relu"), "relu"),
        (lambda f: gemma4.save_gemma4(f, "26b", top_k_experts=7), "7 of 6 experts"),
        (lambda f: qwen.save_qwen3_5(f, output_gate_type="sigmoid"), "output_gate_type"),
        (lambda f: qwen.save_qwen3_5(f, mtp_num_hidden_layers=2), "lacks mtp.layers.1"),
        (lambda f: qwen.save_qwen3_5(f, mtp_use_dedicated_embeddings=True), "lacks mtp.embed_tokens.weight"),
    ],
)
def test_an_unsupported_or_inconsistent_target_is_refused(tmp_path, assert_refused, save, message):
    assert_refused(save(tmp_path), message)


def test_the_dflash_block_size_limits_the_depth(pair, tmp_path, assert_refused):
    target, draft = pair("dflash")[:2]
    assert_refused(target, "depth is 8, but .* block holds at most 7", draft=draft, depth=8)
    short = dflash.save_dflash(tmp_path, target, block_size=3)
    candidates = [jaxspec.Engine(target, one).core.depths.candidates for one in (draft, short)]
    assert candidates == [(0, 1, 2, 4, 7), (0, 1, 2)]
    anchored = pair("speculators dflash-anchor")
    assert jaxspec.Engine(anchored.target, anchored.draft, depth=4).depth == 4


@pytest.mark.parametrize("name", ["assistant", "dflash", "dspark", "dflash2", EAGLE3])
def test_a_draft_is_refused_as_the_model(pair, assert_refused, name):
    assert_refused(pair(name).draft, "cannot run alone. Pass it as the draft")


def test_a_mismatch_is_found_before_any_weights_download(pair, target, monkeypatch, assert_refused):
    folders, asked = {"some/model": target, "some/draft": pair("assistant").draft}, []

    def download(name, allow_patterns, **options):
        asked.extend(allow_patterns)
        return folders[name]

    fake_hub(monkeypatch, download)
    assert_refused("some/model", "another target", draft="some/draft")
    assert not any("safetensors" in pattern for pattern in asked)


@pytest.mark.parametrize(("name", "prefix"), [("dflash", ""), ("mtp", "mtp.")])
def test_a_drafts_own_embedding_and_head_are_used(copied, name, prefix):
    target, draft, folder = copied(name)
    own = {f"{prefix}embed_tokens.weight": torch.randn(tiny.VOCAB, 48)}
    own |= {} if prefix else {"lm_head.weight": torch.randn(tiny.VOCAB, 48), "verifier_norm.weight": torch.ones(48)}
    tiny.edit_tensors(folder, lambda tensors: tensors.update(own))
    vocabulary = load(target, draft).vocabulary
    np.testing.assert_array_equal(vocabulary.embed(None, np.arange(tiny.VOCAB)), own[f"{prefix}embed_tokens.weight"])
    if not prefix:
        np.testing.assert_array_equal(vocabulary.head(None).weight[...], own["lm_head.weight"])
