"""Compares speculative outputs with plain decoding's, and measures how close each disagreement was."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxspec.bench.diagnosis.result import Agreement, Difference
from jaxspec.engine.engine import Engine
from jaxspec.numerics import noise
from jaxspec.outputs.completion import Completion
from jaxspec.sampling_params import SamplingParams

TOLERANCES = {4: 1e-3, 2: 0.3}  # In logits, by the bytes of an activation. bfloat16 steps by 0.125 from 16 to 32.


def compare(
    plain: Engine,
    prompts: Sequence[list[int]],
    params: SamplingParams,
    expected: Sequence[Completion],
    runs: Sequence[tuple[int | str, Sequence[Completion]]],
) -> Agreement:
    """`expected` has logprobs. Each run is a depth and its outputs, whose logprobs count where they have any."""
    tolerance = TOLERANCES[plain.loaded.target.head.compute.dtype.itemsize]
    differences, errors = [], [0.0]
    for depth, outs in runs:
        for index, (prompt, ours, theirs) in enumerate(zip(prompts, outs, expected, strict=True)):
            same = _common_length(ours.token_ids, theirs.token_ids)
            if ours.logprobs and theirs.logprobs:
                errors += np.abs(np.subtract(ours.logprobs[:same], theirs.logprobs[:same])).tolist()
            if ours.token_ids != theirs.token_ids:
                rivals = theirs.token_ids[same : same + 1] + ours.token_ids[same : same + 1]
                margin = _margin(plain, prompt + theirs.token_ids[:same], rivals, params)
                is_near_tie = margin is not None and abs(margin) <= tolerance
                differences.append(Difference(index, same, depth, margin, is_near_tie))
    return Agreement(len(runs) * len(prompts), differences, float(np.max(errors)), tolerance)


def _common_length(ours: list[int], theirs: list[int]) -> int:
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(ours), len(theirs)))


def _margin(plain: Engine, context: list[int], rivals: list[int], params: SamplingParams) -> float | None:
    """The first rival's score over the second's, both from plain decoding. None if an output broke off."""
    if len(rivals) < 2:
        return None
    # A bias forces the token, and logprobs are taken before it.
    forced = [SamplingParams(max_tokens=1, temperature=0, logprobs=0, logit_bias={token: 1e9}) for token in rivals]
    logprobs = [plain.generate(context, one).logprobs[0] for one in forced]
    key = jnp.asarray(noise.request_key(params.seed or 0, 0))
    low, high = noise.position_keys(key[None], jnp.array([[len(context)]]))[0, 0]
    scores = np.array(logprobs) + (params.temperature or 0) * np.asarray(noise.gumbel(low, high, jnp.array(rivals)))
    return float(scores[0] - scores[1])
