"""Checks that adapters which PEFT saved load for every family, and give the logits that PEFT gives.

For most of them transformers runs the merged tensors, so nothing is compiled. `tests/models` shows that the engine
agrees with it.
"""

import functools
import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import jaxspec
from jaxspec import JaxspecError, convert_checkpoint
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
from tests.conftest import cases
from tests.oracles import gemma4, nemotron_h, qwen
from tests.oracles.targets import reference
from tests.support import tiny
from tests.support.checkpoints import assert_same_engine
from tests.support.families import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
EAGER = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
TOKENS = torch.tensor([[5, 7, 9, *tiny.prompt(20)]])
partial = functools.partial


def dense(family, **fields):
    return lambda folder: tiny.save(tiny.model(family, **fields), folder)


BASES = {
    "llama": dense("llama"),
    "qwen2": dense("qwen2"),
    "qwen3": dense("qwen3", tie_word_embeddings=True),
    "mimo": qwen.save_mimo,
    "qwen3 moe": qwen.save_qwen3_moe,
    "qwen3 moe, square stacks": partial(qwen.save_qwen3_moe, fused=True, moe_intermediate_size=48),
    "qwen3.5": partial(qwen.save_qwen3_5, tie_word_embeddings=True),
    "qwen3.5, text only": partial(qwen.save_qwen3_5, multimodal=False),
    "qwen3.5 moe": partial(qwen.save_qwen3_5, moe=True),
    "gemma4": partial(gemma4.save_gemma4, size="e2b"),
    "gemma4 moe": partial(gemma4.save_gemma4, size="26b"),
    "nemotron": nemotron_h.save_nemotron_h,
}
BASES |= {name: row.save for name, row in FAMILIES.items() if name not in BASES and not row.is_quantised}
LINEAR = {"target_modules": "all-linear"}
STACKS = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
QUERIES = {"target_modules": ["q_proj"]}
GEMMA_QUERIES = {"target_modules": r".*language_model.*\.q_proj"}  # PEFT cannot adapt those of its encoders.
TOKEN_IDS = QUERIES | {"trainable_token_indices": [9, 5]}
# PEFT refuses to adapt Mamba's out_proj.
NEMOTRON_LINEAR = {"target_modules": ["in_proj", "q_proj", "o_proj", "up_proj", "down_proj", "embeddings"]}
# Each case has the base, the options of PEFT's LoraConfig, and those of `save_adapter`.
ADAPTERS = {
    **{name: (name, LINEAR) for name in BASES if name not in ("nemotron", "qwen3 moe, square stacks")},
    "nemotron": ("nemotron", NEMOTRON_LINEAR | {"modules_to_save": ["norm_f"]}),
    "qwen3.5, full names in patterns": (
        "qwen3.5",
        {"target_modules": ["q_proj", "embed_tokens"], "alpha_pattern": {"model.layers.2.self_attn.q_proj": 20}},
    ),
    "qwen3.5, with its vision encoder": ("qwen3.5", LINEAR, {"multimodal": True}),
    "gemma3, embeddings and head": ("gemma3", {"target_modules": ["embed_tokens", "lm_head"]}),
    "stacks, mixtral": ("mixtral", STACKS),
    "stacks, deepseek": ("deepseek-v3", STACKS | {"target_modules": ["kv_b_proj"]}),
    "gemma4, embeddings": ("gemma4", {"target_modules": ["embed_tokens", "embed_tokens_per_layer"]}),
    "stacks, on separate experts": ("qwen3 moe", STACKS | {"rank_pattern": {"experts.down_proj": 2}}),
    "stacks, named as modules": ("qwen3 moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "stacks, square": ("qwen3 moe, square stacks", STACKS),
    "stacks, the first alone": ("qwen3.5 moe", QUERIES | {"target_parameters": ["mlp.experts.gate_up_proj"]}),
    "stacks, gemma4": ("gemma4 moe", STACKS | GEMMA_QUERIES),
    "stacks, nemotron": ("nemotron", QUERIES | {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    "stacks, saved whole": ("qwen3 moe", QUERIES | {"modules_to_save": ["experts"]}),
    "stacks, older PEFT": ("qwen3 moe, square stacks", STACKS, {"version": "0.18.1"}),
    "the router": ("qwen3 moe", QUERIES | {"target_parameters": ["gate.weight"], "alpha_pattern": {"gate.weight": 9}}),
    "tokens": ("llama", TOKEN_IDS),
    "tokens, tied": ("qwen3.5", TOKEN_IDS),
    "tokens, gemma4": ("gemma4", TOKEN_IDS | GEMMA_QUERIES),
    "tokens, nemotron": ("nemotron", TOKEN_IDS),
    "tokens, added": ("qwen3", QUERIES | {"trainable_token_indices": [5, tiny.VOCAB + 1]}, {"added": 2}),
    "tokens, added, by module": ("qwen3", QUERIES | {"trainable_token_indices": {"embed_tokens": [5]}}, {"added": 2}),
    "tokens, others in the head": (
        "qwen3",
        QUERIES | {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [7, 9]}},
    ),
    "tokens, in the head alone": ("qwen3", QUERIES | {"trainable_token_indices": {"lm_head": [7]}}),
    "tying, saved": ("qwen3", QUERIES | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tying, adapted": ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "dora": ("qwen3.5", {"target_modules": ["q_proj", "up_proj", "embed_tokens"], "use_dora": True}),
    "biases": ("qwen2", QUERIES | {"bias": "all"}),
    "nora": ("llama", QUERIES | {"init_lora_weights": "nora"}),
    "mica": ("llama", QUERIES | {"init_lora_weights": "mica"}),
}
RUN_IN_CI = ["qwen3.5", "gemma4", "nemotron", "stacks, on separate experts", "tokens, added", "dora"]


def save_adapter(folder, base, settings, multimodal=False, added=0, version=None):
    """Trains nothing, but saves random adapter weights with PEFT. Returns the logits of the adapted model."""
    path = BASES[base](folder / "base")
    if multimodal:
        model = transformers.AutoModelForImageTextToText.from_pretrained(path, **EAGER)
    elif base in ("mimo", "kimi k2", "gemma3", "ministral3"):  # AutoModelForCausalLM cannot load these folders.
        model = reference.__wrapped__(path)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(path, **EAGER)
    torch.manual_seed(0)
    if added:
        model.resize_token_embeddings(tiny.VOCAB + added, mean_resizing=False)
    for name, module in model.named_modules():
        if version and name.endswith(".experts"):
            module.is_transposed = True  # PEFT then lays out the factors as its older versions always did.
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    with torch.no_grad():
        for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
        adapted.save_pretrained(folder / "adapter", save_embedding_layers=bool(added))
        if version:
            tiny.edit_json(folder / "adapter" / "adapter_config.json", peft_version=version)
        return adapted(TOKENS, use_cache=False).logits


@torch.no_grad()
def logits_of(folder):
    """Returns the logits that transformers computes from the tensors that the engine would load."""
    checkpoint = open_model(Source(folder, None, "model"))
    config, names = checkpoint.for_transformers()
    state = {theirs: torch.tensor(checkpoint.tensors.read(ours, np.float32)) for theirs, ours in names.items()}
    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=state, output_loading_info=True, **EAGER
    )
    assert not report["missing_keys"]
    return model.eval()(TOKENS, use_cache=False).logits


@pytest.mark.parametrize("case", cases(ADAPTERS, RUN_IN_CI))
def test_an_adapter_gives_the_logits_of_peft_before_and_after_conversion(tmp_path, case):
    base, settings, *options = ADAPTERS[case]
    expected = save_adapter(tmp_path, base, settings, **dict(*options))
    convert_checkpoint(tmp_path / "adapter", tmp_path / "out")
    for name in ("adapter", "out"):
        np.testing.assert_allclose(logits_of(tmp_path / name), expected, atol=2e-4)
    assert not np.allclose(logits_of(tmp_path / "base"), expected[..., : tiny.VOCAB], atol=0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["stacks, on separate experts", "stacks, nemotron", "stacks, mixtral", "mixtral"])
def test_experts_that_were_stacked_for_an_adapter_pass_verification(tmp_path, case):
    save_adapter(tmp_path, *ADAPTERS[case])
    assert convert_checkpoint(tmp_path / "adapter", tmp_path / "out", verify=True).verified < 1e-4


def test_an_adapter_merges_into_a_converted_base_that_has_no_vision_encoder(tmp_path):
    expected = save_adapter(tmp_path, "qwen3.5", LINEAR, multimodal=True)
    base = convert_checkpoint(tmp_path / "base", tmp_path / "text").out
    report = convert_checkpoint(tmp_path / "adapter", tmp_path / "out", base=base)
    np.testing.assert_allclose(logits_of(report.out), expected, atol=2e-4)
    assert report.skipped
    assert all(".visual." in name for name in report.skipped)


def test_an_adapter_that_has_lost_its_factors_is_refused(tmp_path, assert_refused):
    save_adapter(tmp_path, "qwen3", QUERIES | {"modules_to_save": ["norm"]})
    stored = safetensors.numpy.load_file(path := tmp_path / "adapter" / "adapter_model.safetensors")
    safetensors.numpy.save_file({name: one for name, one in stored.items() if ".lora_" not in name}, path)
    assert_refused(path.parent, "holds no LoRA factors")


def test_settings_that_do_not_fit_the_adapters_tensors_are_refused(tmp_path, assert_refused):
    save_adapter(tmp_path, "qwen3 moe", STACKS | {"trainable_token_indices": [9, 5]})
    original = tiny.read_json(path := tmp_path / "adapter" / "adapter_config.json")
    for changes, message in [
        ({"trainable_token_indices": [9]}, r"rows of model.embed_tokens.weight are \[2, 48\].* calls for \[1, 48\]"),
        ({"trainable_token_indices": [9, 270]}, "must list ids from 0 to 269"),
        ({"trainable_token_indices": None}, "must list ids"),
        ({"target_parameters": ["experts.down_proj"]}, "no stack of experts in target_parameters"),
        ({"target_parameters": "experts"}, "list of names"),
        ({"rank_pattern": {"down_proj": 3}}, "a rank of 3 calls for"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
    ]:
        tiny.edit_json(path, **original | changes)
        assert_refused(path.parent, message)


TIED_LLAMA_ADAPTERS = {
    "attention": {"target_modules": ["q_proj", "v_proj"]},
    "patterns": {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"0.mlp.up_proj": 2},
        "alpha_pattern": {"o_proj": 3},
    },
    "a tied embedding": {"target_modules": ["embed_tokens"]},
    "a saved head and new tokens": {"target_modules": ["k_proj"], "modules_to_save": ["lm_head", "embed_tokens"]},
}


def save_tied_llama_adapter(folder, case):
    """Saves an adapter with PEFT, and returns its folder and the PEFT model."""
    base = tiny.model(tie_word_embeddings=True)
    base.name_or_path = str(tiny.save(base, folder / "base"))
    if "new tokens" in case:
        base.resize_token_embeddings(tiny.VOCAB + 3, mean_resizing=False)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **TIED_LLAMA_ADAPTERS[case]))
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data = 0.2 * torch.randn_like(weight)
    adapted.save_pretrained(folder / "adapter", safe_serialization=case != "patterns")
    return folder / "adapter", adapted.eval()


@pytest.mark.parametrize("case", TIED_LLAMA_ADAPTERS)
def test_a_peft_adapter_is_merged(tmp_path, case):
    (adapter, reference), prompt = save_tied_llama_adapter(tmp_path, case), tiny.prompt(9)
    (adapter / "chat_template.jinja").write_text("its own")
    convert_checkpoint(adapter, tmp_path / "out")
    assert_same_engine(adapter, tmp_path / "out")
    shutil.rmtree(tmp_path / "base")
    engine = jaxspec.Engine(tmp_path / "out", None, chunk_tokens=16)
    (top,) = engine.generate(prompt, max_tokens=1, logprobs=engine.loaded.target.vocab_size).top_logprobs
    expected = reference(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).detach()
    np.testing.assert_allclose([top[token] for token in range(len(expected))], expected, atol=1e-4)
    assert engine.tokenizer.chat_template == "its own"


def test_a_moved_base_must_be_named_and_an_adapter_that_cannot_be_merged_is_refused(tmp_path):
    adapter, _ = save_tied_llama_adapter(tmp_path, "attention")
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(JaxspecError, match=r"is an adapter.*does not exist.*--base"):
        convert_checkpoint(adapter, tmp_path / "out")
    assert convert_checkpoint(adapter, tmp_path / "out", base=moved).written
    original = (adapter / "adapter_config.json").read_text()
    for field, value in [("use_dora", True), ("init_lora_weights", "pissa"), ("peft_type", "IA3")]:
        (adapter / "adapter_config.json").write_text(json.dumps(json.loads(original) | {field: value}))
        with pytest.raises(JaxspecError, match=field if value is True else value):
            convert_checkpoint(adapter, tmp_path / "other", base=moved)
    (moved / "adapter_config.json").write_text(original)
    with pytest.raises(JaxspecError, match="both a full model and an adapter"):
        convert_checkpoint(moved, tmp_path / "other")


def test_an_adapters_inline_template_wins_and_no_path_is_stored(target, tmp_path):
    tiny.edit_json((base := tiny.clone(target, tmp_path)) / "config.json", _name_or_path="/private/place")
    peft.get_peft_model(tiny.model(), peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    settings = tiny.read_json(base / "tokenizer_config.json") | {"chat_template": "mine"}
    (tmp_path / "adapter" / "tokenizer_config.json").write_text(json.dumps(settings))
    out = convert_checkpoint(tmp_path / "adapter", tmp_path / "out", base=base).out
    assert jaxspec.Engine(out).tokenizer.chat_template == "mine"
    assert "private" not in (out / "config.json").read_text()
