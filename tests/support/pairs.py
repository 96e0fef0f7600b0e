"""Tiny targets with their drafters, and for each an oracle of its draft logits."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import special

import jaxspec
from tests.oracles import deepseek, dflash, dflash2, dspark, gemma4, nemotron_h, qwen, trained_head
from tests.oracles.targets import target_logits
from tests.support import tiny

FIXTURES = Path(__file__).parents[1] / "fixtures" / "speculators"
SLIDING, FULL = gemma4.SLIDING, gemma4.FULL


class Pair(NamedTuple):
    target: Path
    draft: Any  # This is the `draft` option of `Engine`.
    # The oracle takes a step's tokens and its earlier drafts. It returns the next draft's logits, or None if unknown.
    oracle: Callable[[list[int], list[int]], np.ndarray | None] | None = None
    script: list[int] | None = None  # A stored oracle knows only this sequence.
    placeholder: int | None = None  # This is a speech model's audio placeholder token.

    def spoken(self, prompt):
        """Returns, for a speech model, the prompt with up to 20 of its tokens turned into audio frames."""
        if self.placeholder is None or isinstance(prompt, str) or len(prompt) < 6:
            return prompt
        frames = min(len(prompt) - 3, 20)
        return [*prompt[:2], *[self.placeholder] * frames, *prompt[2 + frames :]]

    def with_clips(self, tokens):
        """Returns a `spoken` prompt as a user passes it: with one placeholder, and a clip of as many frames."""
        frames = len([*itertools.takewhile(lambda token: token == self.placeholder, tokens[2:22])])
        return (tokens[:3] + tokens[2 + frames :], [clip(frames)]) if frames else (tokens, [])

    def target_logprobs(self, tokens):
        """Returns the oracle's logprobs [tokens, vocab] of what follows each of these `spoken` tokens."""
        if self.placeholder is None:
            return tiny.reference_logprobs(self.target, tokens)
        from tests.oracles import speech

        return special.log_softmax(speech.logits(self.target, *self.with_clips(tokens)), axis=-1)

    def engine(self, draft=..., **options):
        """A speech model's engine makes its prompts `spoken`, so that tests of text serve for audio too."""
        engine = jaxspec.Engine(self.target, self.draft if draft is ... else draft, **{"depth": 4} | options)

        def with_audio(call, prompts, *args, **options):
            if isinstance(prompts, str) or isinstance(prompts[0], int):
                prompt, clips = self.with_clips(self.spoken(prompts))
                return call(prompt, *args, audio=clips, **options)
            prompts, audio = zip(*(self.with_clips(self.spoken(prompt)) for prompt in prompts), strict=True)
            return call(list(prompts), *args, audio=list(audio), **options)

        if self.placeholder is not None:
            engine.generate, engine.stream = partial(with_audio, engine.generate), partial(with_audio, engine.stream)
        return engine


@functools.cache
def clip(frames):
    from tests.oracles import perception

    return perception.speech(2, seed=frames)[: 1280 * frames]


def ngram(folder):
    built = tiny.model()
    built.lm_head.weight.data[:6] *= 5  # Lookup is right only where the output repeats, so a few tokens dominate.
    return Pair(tiny.save(built, folder), "ngram")


def model(folder, recurrent=False):
    if recurrent:
        target, draft = (qwen.save_qwen3_5(folder / str(seed), seed=seed) for seed in (0, 1))
    else:
        target = tiny.save(tiny.model(), folder / "target")
        draft = tiny.save(tiny.disturbed(tiny.model()), folder / "draft")
    return Pair(target, draft, lambda tokens, drafts: target_logits(draft, tokens + drafts)[-1])


def wide_model(folder):
    built = tiny.model("qwen3", hidden_size=128, head_dim=64, num_attention_heads=2, num_key_value_heads=1)
    for weight in built.parameters():  # Halving the matrices keeps the logits as large as the narrow models'.
        weight.data *= 0.5 if weight.ndim == 2 else 1
    target, draft = tiny.save(built, folder / "target"), tiny.save(tiny.disturbed(built, 0.01), folder / "draft")
    return Pair(target, draft, lambda tokens, drafts: target_logits(draft, tokens + drafts)[-1])


def self_draft(folder):
    """Its oracle needs exact activations, so it is in tests/drafters/test_self_draft.py."""
    return Pair(tiny.save(tiny.model(), folder), "self")


def mtp(folder, save=qwen.save_qwen3_5, **options):
    return Pair(save(folder, **options), "mtp", lambda tokens, drafts: qwen.mtp_logits(folder, tokens, drafts)[-1])


def latent_mtp(folder):
    deepseek.save(folder, deepseek.DEEPSEEK_V3)
    return Pair(folder, "mtp", lambda tokens, drafts: deepseek.mtp_logits(folder, tokens, drafts)[-1])


def trained(folder):
    target = tiny.save(tiny.model(), folder / "target")
    head = trained_head.save_head(folder / "head", target)
    return Pair(target, head, partial(trained_head.head_logits, head, target))


def nemotron(folder, **options):
    nemotron_h.save_nemotron_h(folder, **options)
    return Pair(folder, "mtp", lambda tokens, drafts: nemotron_h.head_logits(folder, tokens, drafts)[-1])


def speech_export(folder, kind, **options):
    from tests.oracles import speech  # It needs a newer transformers than the other oracles.

    folder = speech.save_export(folder / "export", kind, llm={"max_position_embeddings": tiny.CONTEXT}, **options)

    def oracle(tokens, drafts):
        return speech.head_logits(folder, *pair.with_clips(tokens), drafts)[-1]

    pair = Pair(folder, "auto", oracle, placeholder=speech.placeholder(folder))
    return pair


def assistant(folder, size, sliding_window=8, **options):
    target = gemma4.save_gemma4(folder / "target", size, sliding_window=sliding_window)
    draft = gemma4.save_assistant(folder / "draft", target, **options)
    return Pair(target, draft, lambda tokens, drafts: gemma4.assistant_logits(draft, target, tokens, drafts)[-1])


def tapped_target(folder, family, layers=3):
    target = folder / "target"
    if family == "qwen3_5":
        qwen.save_qwen3_5(target, steps=0)
    elif family == "gemma4":
        gemma4.save_gemma4(target, "31b")
    else:
        scales = {"embedding_multiplier": 3.0} if family == "granite" else {}
        tiny.save(tiny.model(family, num_hidden_layers=layers, **scales), target)
    return target


def original_dflash(folder, family, layers=3, block_size=8, **options):
    target = tapped_target(folder, family, layers)
    draft = dflash.save_dflash(folder / "draft", target, block_size, **options)
    return Pair(target, draft, lambda tokens, drafts: dflash.dflash_logits(draft, target, tokens)[len(drafts)])


def original_dspark(folder, family="qwen3", **options):
    draft = dspark.save_dspark(folder / "draft", target := tapped_target(folder, family), **options)
    return Pair(target, draft, lambda tokens, drafts: dspark.dspark_outputs(draft, target, tokens, drafts)[0])


def original_dflash2(folder, family="qwen3", **options):
    draft = dflash2.save_dflash2(folder / "draft", target := tapped_target(folder, family), **options)
    return Pair(target, draft, partial(dflash2.dflash2_logits, draft, target))


def stored(case, draft=None):
    """Pairs a speculators draft, or a copy of it in another layout, with the logits that the package computed."""
    expected = dict(np.load(FIXTURES / case / "expected.npz"))
    script = expected["tokens"].tolist()

    def oracle(tokens, drafts):
        known = expected["logits"][len(drafts), len(tokens) - 1]
        reads_drafts = not case.startswith("dflash-")
        if np.isnan(known).any() or (reads_drafts and script[: len(tokens + drafts)] != tokens + drafts):
            return None
        logits = np.full(96, -np.inf)
        logits[expected["token_ids"]] = known
        return logits

    return Pair(FIXTURES / str(expected["target"]), draft or FIXTURES / case, oracle, script)


def original_eagle3(folder, case, prefix="", layer="midlayer.", without=(), **changes):
    """Rewrites a speculators draft as EAGLE's authors and other trainers save theirs."""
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
    """Gives a speculators draft new embeddings and a new vocabulary map, for a target that has the tiny tokenizer."""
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
    "self": self_draft,
    "model": model,
    "model, head size 64": wide_model,
    "recurrent model": partial(model, recurrent=True),
    "mtp": mtp,
    "mtp, moe": partial(mtp, moe=True),
    "mtp, moe, fused, text only": partial(mtp, moe=True, fused_head_experts=True, multimodal=False),
    "mtp, two steps, tied": partial(mtp, steps=2, tie_word_embeddings=True),
    "mtp, mimo": partial(mtp, save=qwen.save_mimo),
    "mtp, mimo, three steps": partial(mtp, save=qwen.save_mimo, steps=3),
    "mtp, nemotron": nemotron,
    "mtp, nemotron, latent, two long steps": partial(nemotron, latent=True, steps=2, head_pattern="*E*E"),
    "mtp, deepseek": latent_mtp,
    "trained head": trained,
    "speech": partial(speech_export, kind="A"),
    "speech, unrolled, per expert": partial(speech_export, kind="B", steps=2, repeated=False, packed=False),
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
    "dspark": original_dspark,
    "dspark, gated": partial(original_dspark, markov_head_type="gated", confidence_head_with_markov=False),
    "dspark, rnn": partial(original_dspark, markov_head_type="rnn"),
    "dspark, no heads": partial(
        original_dspark,
        markov_rank=0,
        markov_head_type=...,
        enable_confidence_head=False,
        confidence_head_with_markov=...,
    ),
    "dflash2": original_dflash2,
    "dflash2, qwen3.5, sliding, capped": partial(
        original_dflash2,
        family="qwen3_5",
        layer_types=[SLIDING] * 2,
        settings={"conv_kernel_size": 2, "output_multiplier": 0.6, "final_logit_softcapping": 2.0},
    ),
    "eagle3": eagle3,
    "eagle3, original": partial(original_eagle3, case="eagle3-plain"),
    "eagle3, original, plain name": partial(original_eagle3, case="eagle3-llama", architectures=["LlamaForCausalLM"]),
    "eagle3, original, nested taps": partial(original_eagle3, case="eagle3-qwen3", eagle_config=NESTED_TAPS),
    "eagle3, original, stale layer count": partial(
        original_eagle3, case="eagle3-plain", num_hidden_layers=40, layer_types=...
    ),
    "eagle3, original, sliding": partial(original_eagle3, case="eagle3-sliding", layer_types=...),
    "eagle3, prefixed": partial(original_eagle3, case="eagle3-llama", prefix="model.", layer="layers.0."),
    **{
        f"speculators {path.name}": lambda folder, case=path.name: stored(case)
        for path in sorted(FIXTURES.iterdir())
        if not path.name.startswith("target")
    },
}
