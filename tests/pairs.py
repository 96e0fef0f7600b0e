"""Tiny targets with their drafters, and for each an oracle of its draft logits."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tests import tiny
from tests.oracles import dflash, gemma4, qwen
from tests.oracles.targets import target_logits

FIXTURES = Path(__file__).parent / "fixtures" / "speculators"
SLIDING, FULL = gemma4.SLIDING, gemma4.FULL


class Pair(NamedTuple):
    target: Path
    draft: Any  # As `Engine` takes it.
    # From a round's tokens and its earlier drafts, to the next draft's logits. None where it does not know them.
    oracle: Callable[[list[int], list[int]], np.ndarray | None] | None = None
    script: list[int] | None = None  # The one sequence that a stored oracle knows.


def ngram(folder):
    return Pair(tiny.save(tiny.model(), folder), "ngram")


def model(folder, recurrent=False):
    if recurrent:
        target, draft = (qwen.save_qwen3_5(folder / str(seed), seed=seed) for seed in (0, 1))
    else:
        target = tiny.save(tiny.model(), folder / "target")
        draft = tiny.save(tiny.disturbed(tiny.model()), folder / "draft")
    return Pair(target, draft, lambda tokens, drafts: target_logits(draft, tokens + drafts)[-1])


def mtp(folder, save=qwen.save_qwen3_5, **options):
    return Pair(save(folder, **options), "mtp", lambda tokens, drafts: qwen.mtp_logits(folder, tokens, drafts)[-1])


def assistant(folder, size, **options):
    target = gemma4.save_gemma4(folder / "target", size)
    draft = gemma4.save_assistant(folder / "draft", target, **options)
    return Pair(target, draft, lambda tokens, drafts: gemma4.assistant_logits(draft, target, tokens, drafts)[-1])


def original_dflash(folder, family, layers=3, block_size=8, **options):
    target = folder / "target"
    if family == "qwen3_5":
        qwen.save_qwen3_5(target, steps=0)
    else:
        tiny.save(tiny.model(family, num_hidden_layers=layers), target)
    draft = dflash.save_dflash(folder / "draft", target, block_size, **options)
    return Pair(target, draft, lambda tokens, drafts: dflash.dflash_logits(draft, target, tokens)[len(drafts)])


def stored(case, draft=None):
    """A speculators draft, or a copy of it in another layout, against the logits that the package computed."""
    expected = dict(np.load(FIXTURES / case / "expected.npz"))
    script = expected["tokens"].tolist()

    def oracle(tokens, drafts):
        known = expected["logits"][len(drafts), len(tokens) - 1]
        if np.isnan(known).any() or (case.startswith("eagle3") and script[: len(tokens + drafts)] != tokens + drafts):
            return None
        logits = np.full(96, -np.inf)
        logits[expected["token_ids"]] = known
        return logits

    return Pair(FIXTURES / str(expected["target"]), draft or FIXTURES / case, oracle, script)


def original_eagle3(folder, case, prefix="", layer="midlayer.", without=(), **changes):
    """A speculators draft, rewritten as EAGLE's authors and other trainers save theirs."""
    draft = tiny.clone(FIXTURES / case, folder)
    old = tiny.read_json(draft / "config.json")
    kept = {name: old[name] for name in ("draft_vocab_size", "norm_before_residual") if old[name]}
    fields = old["transformer_layer_config"] | kept | {"architectures": ["LlamaForCausalLMEagle3"]}
    (draft / "config.json").write_text("{}")
    tiny.edit_json(draft / "config.json", **fields | changes)

    def rename(tensors):
        for name in [*tensors]:
            tensor, lead = tensors.pop(name), "" if name.startswith("lm_head") else prefix
            if name not in without:
                tensors[lead + name.replace("layers.0.", layer)] = tensor

    tiny.edit_tensors(draft, rename)
    return stored(case, draft)


def eagle3(folder):
    """A speculators draft, with new embeddings and a new vocabulary map for a target that has the tiny tokenizer."""
    target = tiny.save(tiny.model("qwen3", hidden_size=32, num_hidden_layers=4), folder / "target")
    draft = tiny.clone(FIXTURES / "eagle3-qwen3", folder)
    layers = tiny.read_json(draft / "config.json")["transformer_layer_config"] | {"vocab_size": tiny.VOCAB}
    tiny.edit_json(draft / "config.json", transformer_layer_config=layers, eagle_aux_hidden_state_layer_ids=[1, 2, 3])
    tiny.edit_tensors(draft, lambda tensors: [tensors.pop(name) for name in ("embed_tokens.weight", "t2d")])
    return Pair(target, draft)


partial = functools.partial
NESTED_TAPS = {"eagle_aux_hidden_state_layer_ids": [0, 2, 5], "use_aux_hidden_state": True}
PAIRS = {
    "ngram": ngram,
    "model": model,
    "recurrent model": partial(model, recurrent=True),
    "mtp": mtp,
    "mtp, moe": partial(mtp, moe=True),
    "mtp, moe, fused, text only": partial(mtp, moe=True, fused_head_experts=True, multimodal=False),
    "mtp, two steps, tied": partial(mtp, steps=2, tie_word_embeddings=True),
    "mtp, mimo": partial(mtp, save=qwen.save_mimo),
    "mtp, mimo, three steps": partial(mtp, save=qwen.save_mimo, steps=3),
    "assistant": partial(assistant, size="e2b"),
    "assistant, e4b": partial(assistant, size="e4b", layer_types=[SLIDING, SLIDING, FULL]),
    "assistant, 26b, untied": partial(assistant, size="26b", tie_word_embeddings=False),
    "assistant, 31b, no centroids": partial(assistant, size="31b", centroids=False),
    "dflash": partial(original_dflash, family="qwen3"),
    "dflash, llama, default taps": partial(
        original_dflash, family="llama", layers=6, dflash_config={"mask_token_id": 3}
    ),
    "dflash, qwen3.5, long block": partial(original_dflash, family="qwen3_5", block_size=20),
    "dflash, sliding": partial(original_dflash, family="qwen3", layer_types=[SLIDING, FULL]),
    "eagle3": eagle3,
    "eagle3, original": partial(original_eagle3, case="eagle3-plain"),
    "eagle3, original, plain name": partial(original_eagle3, case="eagle3-llama", architectures=["LlamaForCausalLM"]),
    "eagle3, original, nested taps": partial(original_eagle3, case="eagle3-qwen3", eagle_config=NESTED_TAPS),
    "eagle3, prefixed": partial(original_eagle3, case="eagle3-llama", prefix="model.", layer="layers.0."),
    **{
        f"speculators {path.name}": lambda folder, case=path.name: stored(case)
        for path in sorted(FIXTURES.iterdir())
        if not path.name.startswith("target")
    },
}
