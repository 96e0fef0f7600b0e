"""Tiny random checkpoints in the published layout, and transformers as their oracle."""

import copy
import json
import shutil

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import jaxspec
from jaxspec.drafters.scripted import Scripted
from tests.oracles.targets import target_logits

VOCAB, CONTEXT = 270, 128  # The tokenizer has 258 tokens; the rest is padding.
BOS, EOS = 256, 257
USUAL = {"chunk_tokens": 16, "depth": 4}  # With depth="auto", a test's steps would depend on the clock.
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def model(family="llama", seed=0, **overrides):
    fields = {
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    torch.manual_seed(seed)
    built = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **fields | overrides)
    )
    for name, weight in built.named_parameters():  # Stock initial values would hide a dropped bias or norm.
        weight.data = torch.randn_like(weight) * 0.2 + ("norm" in name)
    return built.eval()


def disturbed(original, amount=0.02):
    changed = copy.deepcopy(original)
    for weight in changed.parameters():
        weight.data += amount * torch.randn_like(weight)
    return changed


def chain(tokens):
    """Returns a model that follows each of these distinct tokens with the next."""
    assert len(set(tokens)) == len(tokens)
    built = model(eos_token_id=EOS)
    for name, weight in built.named_parameters():
        if "o_proj" in name or "down_proj" in name or "lm_head" in name:
            weight.data.zero_()
    embeddings = built.model.embed_tokens.weight.data
    built.lm_head.weight.data[tokens[1:]] = torch.nn.functional.normalize(embeddings[tokens[:-1]])
    return built


def tokenizer(reverse=False):
    """Returns a tokenizer with one token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", chat_template=TEMPLATE)


def save(built, folder, with_tokenizer=True, **options):
    built.save_pretrained(folder, **options)
    if with_tokenizer:
        tokenizer().save_pretrained(folder)
    return folder


def clone(folder, destination):
    return shutil.copytree(folder, destination / "copy")


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **fields):
    """A field set to ... is removed."""
    content = read_json(path) | fields
    path.write_text(json.dumps({name: value for name, value in content.items() if value is not ...}))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def reference_logits(folder, tokens):
    """Returns logits [tokens, vocab] from one teacher-forced pass."""
    return torch.from_numpy(target_logits(folder, tokens)).double()


def reference_logprobs(folder, tokens):
    return reference_logits(folder, tokens).log_softmax(-1).numpy()


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def scripted(folder, scripts, right_for, **options):
    """Returns an engine with a scripted drafter. Scripts are padded to one shape, so that engines share programs."""
    padded = [[*script, *[0] * (CONTEXT - len(script))] for script in scripts]
    return jaxspec.Engine(folder, Scripted(padded, right_for), **USUAL | options)


def assert_same(actual, expected):
    assert (actual.token_ids, actual.text) == (expected.token_ids, expected.text)
    assert actual.finish_reason == expected.finish_reason
    assert sum(actual.stats.tokens_by_step) == max(len(actual.token_ids) - 1, 0)
    assert (actual.logprobs is None) == (expected.logprobs is None)
    np.testing.assert_allclose(actual.logprobs or [], expected.logprobs or [], atol=1e-4)
    for field in ("top_logprobs", "prompt_logprobs"):
        for ours, theirs in zip(getattr(actual, field) or [], getattr(expected, field) or [], strict=True):
            assert list(ours or {}) == list(theirs or {})
            np.testing.assert_allclose(list((ours or {}).values()), list((theirs or {}).values()), atol=1e-4)


def assert_matches_reference(folder, prompt_ids, completion, atol=1e-4):
    """Compares a greedy completion and its logprobs with transformers."""
    expected = reference_logprobs(folder, prompt_ids + completion.token_ids)[len(prompt_ids) - 1 : -1]
    assert completion.token_ids == expected.argmax(-1).tolist()
    np.testing.assert_allclose(completion.logprobs, expected.max(-1), atol=atol)
    for top, row in zip(completion.top_logprobs, expected, strict=True):
        np.testing.assert_allclose(list(top.values()), row[list(top)], atol=atol)
        np.testing.assert_allclose(list(top.values()), np.sort(row)[::-1][: len(top)], atol=atol)


def check_logprobs(folder, atol=1e-4, **options):
    """Compares the logprobs of a prompt of several chunks, and of its greedy continuation, with transformers."""
    tokens = prompt(70)
    engine = jaxspec.Engine(folder, **{"chunk_tokens": 32, "depth": 4, **options})
    out = engine.generate(tokens, max_tokens=20, logprobs=3, prompt_logprobs=0)
    assert_matches_reference(folder, tokens, out, atol)
    expected = reference_logprobs(folder, tokens)[np.arange(69), tokens[1:]]
    actual = [entry[token] for entry, token in zip(out.prompt_logprobs[1:], tokens[1:], strict=True)]
    np.testing.assert_allclose(actual, expected, atol=atol)


def assert_no_page_is_held(engine):
    kv_cache, sizes = engine.core.scheduler.kv_cache, engine.core.cache_config
    assert (kv_cache.pages.available(), kv_cache.slots.available()) == (sizes.pages, sizes.slots)
