"""Compares speculative outputs with plain decoding's, and measures how close each disagreement was."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxspec.bench.diagnosis.result import Agreement, Difference
from jaxspec.engine.engine import Engine
from jaxspec.numerics import noise
from jaxspec.outputs.completion import Completion
from jaxspec.sampling_params import SamplingParams

# These are tolerances in logits, keyed by the bytes of an activation. Between 16 and 32, bfloat16 values are 0.125
# apart.
TOLERANCES = {4: 1e-3, 2: 0.3}


def compare(
    plain: Engine,
    prompts: Sequence[list[int]],
    params: SamplingParams,
    expected: Sequence[Completion],
    runs: Sequence[tuple[int | str, Sequence[Completion]]],
) -> Agreement:
    """Compares each run's outputs with `expected`, which are plain decoding's and must have logprobs.

    A run is a depth and its outputs. Their logprobs are compared too, if they have any.
    """
    tolerance = TOLERANCES[plain.loaded.target.head.compute.dtype.itemsize]
    differences, errors = [], [0.0]
    for depth, outs in runs:
        for index, (prompt, output, reference) in enumerate(zip(prompts, outs, expected, strict=True)):
            same = _common_length(output.token_ids, reference.token_ids)
            if output.logprobs and reference.logprobs:
                errors += np.abs(np.subtract(output.logprobs[:same], reference.logprobs[:same])).tolist()
            if output.token_ids != reference.token_ids:
                candidates = reference.token_ids[same : same + 1] + output.token_ids[same : same + 1]
                margin = _margin(plain, prompt + reference.token_ids[:same], candidates, params)
                is_near_tie = margin is not None and abs(margin) <= tolerance
                differences.append(Difference(index, same, depth, margin, is_near_tie))
    return Agreement(len(runs) * len(prompts), differences, float(np.max(errors)), tolerance)


def _common_length(output: list[int], reference: list[int]) -> int:
    pairs = enumerate(zip(output, reference, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(output), len(reference)))


def _margin(plain: Engine, context: list[int], candidates: list[int], params: SamplingParams) -> float | None:
    """Returns how far plain decoding scores the first of two tokens above the second, including sampling noise.

    Returns None if there are not two tokens, because one of the outputs ended there.
    """
    if len(candidates) < 2:
        return None
    # A large bias forces each token. Logprobs are computed before the bias is added.
    forced = [SamplingParams(max_tokens=1, temperature=0, logprobs=0, logit_bias={token: 1e9}) for token in candidates]
    logprobs = [plain.generate(context, one).logprobs[0] for one in forced]
    key = jnp.asarray(noise.request_key(params.seed or 0, 0))
    low, high = noise.position_keys(key[None], jnp.array([[len(context)]]))[0, 0]
    scores = np.array(logprobs) + (params.temperature or 0) * np.asarray(noise.gumbel(low, high, jnp.array(candidates)))
    return float(scores[0] - scores[1])
