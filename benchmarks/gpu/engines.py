"""Runs a whole bfloat16 engine for each kind of drafter, and compares it with transformers.

The KV cache starts full of NaN, which exposes any read of an unwritten entry. The checkpoints are the test suite's tiny
ones, and the oracles run in float32. The limits apply to the median error and not the maximum, because rounding may
send a token to another expert.
"""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import transformers

import jaxspec
from benchmarks.gpu.report import Figures, Report, Skipped
from benchmarks.gpu.setup import DEPTH, Setup
from jaxspec.convert.files import upstream
from tests.support import pairs, tiny
from tests.support.gpu_emulation import bfloat16_activations, pools_full_of_nan
from tests.support.steering import steering

WIDE = "model, head size 64"  # The other pairs' heads are too small for the Mosaic GPU attention and its cache write.
KINDS = {
    "Qwen3 with heads of 64 and packed prompts": WIDE,
    "a draft model": "model",
    "an EAGLE-3 draft": "speculators eagle3-qwen3",
    "an MTP head, with experts and the delta rule": "mtp, moe",
    "DFlash": "dflash",
    "DSpark": "dspark",
    "DFlash 2": "dflash2",
    "an MTP head, with latent attention": "mtp, deepseek",
    "a Gemma 4 assistant": "assistant",
    "n-grams": "ngram",
    "a trained head": "trained head",
    "an MTP head, with Mamba": "mtp, nemotron",
    "a speech model's MTP head": "speech",
}
TOKENS = 19
LIMITS = {"max_tokens": TOKENS, "ignore_eos": True}
MEDIAN_ERROR = 0.1  # This is in logits. Rounding gives up to 0.05, and a wrong position gives more than 1.
SAMPLING = {"temperature": 3, "top_k": 100, "top_p": 0.99, "seed": 0, "logprobs": 3}


def compare(report: Report, setup: Setup) -> None:
    as_on_a_gpu = bfloat16_activations() if setup.is_rehearsal else contextlib.nullcontext()
    with upstream.quietly(), as_on_a_gpu, pools_full_of_nan():
        for kind, name in KINDS.items():
            report.run(kind, _on_a_pair, _compare_output, setup, name)
            if name != "ngram":  # A broken drafter gives the right text too, so its logits are compared as well.
                report.run(f"{kind}: draft logits", _on_a_pair, _compare_drafts, setup, name)


def _on_a_pair(compare: Callable[..., Figures], setup: Setup, name: str) -> Figures:
    kernels = "pallas-interpret" if setup.is_rehearsal else "auto"
    options = {"dtype": "bfloat16", "kernels": kernels, "chunk_tokens": 32, "max_batch": 2 if name == WIDE else 1}
    try:
        with tempfile.TemporaryDirectory() as folder:
            pair = pairs.PAIRS[name](Path(folder))
            return compare(pair, (pair.script or tiny.prompt(37))[:37], options)
    except ImportError as error:
        if not (error.name or "").startswith("transformers"):
            raise
        raise Skipped(f"its oracle needs {error.name}, which transformers {transformers.__version__} lacks") from None
    finally:
        jax.clear_caches()


def _compare_output(pair: pairs.Pair, prompt: list[int], options: dict[str, Any]) -> Figures:
    engine = pair.engine(depth=DEPTH, **options)
    assert engine.kernels["paged_attention"].startswith("pallas"), engine.kernels
    engine.core.buckets.min_batch = engine.max_batch
    greedy = engine.generate([*[prompt[:-6:-1]] * (engine.max_batch - 1), prompt], temperature=0, **LIMITS)[-1]
    sampled = engine.generate(prompt, **SAMPLING, **LIMITS)

    def oracle(out: jaxspec.Completion) -> tuple[np.ndarray, np.ndarray]:
        """Returns transformers' logprobs of the output's tokens, and its best logprobs."""
        assert len(out.token_ids) == TOKENS, out.error
        rows = pair.target_logprobs(pair.spoken(prompt) + out.token_ids)[len(prompt) - 1 : -1]
        return rows[np.arange(TOKENS), out.token_ids], rows.max(axis=1)

    chosen, best = oracle(greedy)
    figures = {
        "greedy_tokens_equal": float(np.mean(chosen == best)),
        "logprob_error": float(np.median(np.abs(oracle(sampled)[0] - sampled.logprobs))),
    }
    assert figures["greedy_tokens_equal"] >= 0.7, figures
    assert figures["logprob_error"] < MEDIAN_ERROR, figures
    return figures


def _compare_drafts(pair: pairs.Pair, prompt: list[int], options: dict[str, Any]) -> Figures:
    """Compares the drafter's logits with its oracle's.

    The drafts are replaced according to transformers' greedy tokens, so that some are accepted and some are rejected.
    """
    script = pair.script or [*pair.spoken(prompt)]
    while len(script) < len(prompt) + TOKENS:
        script = [*script, int(pair.target_logprobs(script)[-1].argmax())]
    with steering([script]) as calls:
        pair.engine(depth=3, quantize="none", **options).generate(prompt, temperature=0, **LIMITS)
    errors = _draft_errors(pair, calls)
    assert max(errors) < MEDIAN_ERROR, errors
    return {"draft_logit_error": max(errors)}


def _draft_errors(pair: pairs.Pair, calls: list) -> list[float]:
    """Returns the median error of the draft logits at depths 1 to 3."""
    errors: list[list[float]] = [[], [], []]
    for call in calls:
        if (expected := pair.oracle(call.tokens, call.drafts)) is not None:
            scored = np.isfinite(expected)  # A reduced vocabulary has -inf elsewhere.
            errors[len(call.drafts)] += np.abs(call.logits[scored] - expected[scored]).tolist()
    assert all(errors), "The oracle knows none of the drafts at some depth."
    return [float(np.median(at_depth)) for at_depth in errors]
