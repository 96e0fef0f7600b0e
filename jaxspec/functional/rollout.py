"""Speculative decoding as a pure function of arrays."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.config import EngineConfig
from jaxspec.decoding import loop, programs, step
from jaxspec.decoding.loop import Rollout
from jaxspec.engine.batch_arrays import pack_request
from jaxspec.engine.input_processor import resolve_params
from jaxspec.errors import OptionError, PromptError
from jaxspec.functional import arguments, meshes
from jaxspec.loaded_models import LoadedModels
from jaxspec.numerics import noise
from jaxspec.sampling import bad_words
from jaxspec.sampling.logits_processor import LogitsProcessor
from jaxspec.sampling.sequences import Sequences
from jaxspec.sampling_params import LARGE, SAMPLING_OPTIONS, SamplerMode, SamplingParams, sampler_arrays
from jaxspec.scheduler.depth import candidate_depths
from jaxspec.scheduler.request import Request
from jaxspec.utils import validation
from jaxspec.utils.jax_settings import default_array_rules

NOT_FOR_ROLLOUTS = {
    "seed": "Each row's seed is in seeds.",
    "n": "Repeat the row, with another seed.",
    "stop": "Stop strings need the tokenizer. Use stop_token_ids, and pass stop=[] if the checkpoint sets some.",
    "structured_outputs": "A grammar's masks come from the host, so use an Engine, or a logits_processor.",
    "skip_special_tokens": "It returns no text.",
    "include_stop_str_in_output": "It returns no text.",
    "logprobs": "It always returns the output tokens' logprobs, and forward gives those of other tokens.",
    "prompt_logprobs": "forward gives a prompt's logits.",
}


class Rows(NamedTuple):
    token_ids: Any  # int32 [batch, length]
    lengths: Any  # int32 [batch]
    seeds: Any  # uint32 [batch, 2]: the low word and the high word
    temperatures: Any  # float32 [batch]


def rollout(
    models: LoadedModels,
    token_ids: Any,
    lengths: Any,
    seeds: Any,
    *,
    max_tokens: int,
    depth: int | str = "auto",
    temperature: Any = None,
    logprobs_mode: str = "raw_logprobs",
    logits_processor: LogitsProcessor | None = None,
    **options: Any,
) -> Rollout:
    """Generates for a batch of prompts. Row i equals `engine.generate(prompt_i, seed=seeds[i])` with these options.

    It is pure, so it runs inside `jax.jit`. It has no gradient, and blocks that of the weights.

    Args:
        models: The result of `jaxspec.load`.
        token_ids: [batch, length], the prompts, padded on the right with any value.
        lengths: [batch], how many tokens each prompt has.
        seeds: [batch] integers. Rows with one prompt and one seed are equal, so give each its own. `jax.jit` cuts
            its arguments to 32 bits, so pass large ones as uint32.
        max_tokens: The most tokens to generate for a row, and the width of the results.
        depth: Draft tokens per step. "auto" is up to 4, and lets the drafter stop early or use n-gram lookup.
        temperature: A number, or an array [] or [batch], which may be traced. The other options must be Python values.
        logprobs_mode: As for `Engine`. A trainer that divides its logits by the temperature needs "processed_logprobs".
        logits_processor: As for `Engine`. It is traced in each call, so use it inside your own `jax.jit`.
        options: The other fields of `SamplingParams`, except `seed`, `n`, `logprobs` and those that need text.
    """
    if not isinstance(models, LoadedModels):
        raise OptionError(f"rollout takes the result of jaxspec.load, not a {type(models).__name__}.")
    for name, value in {"max_tokens": max_tokens, "depth": depth, **options}.items():
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            raise OptionError(
                f"{name} must be a Python value, but it is traced. Make it a static argument of your jit."
            )
    config = EngineConfig(depth=depth, logprobs_mode=logprobs_mode, logits_processor=logits_processor)
    max_tokens = validation.integer("max_tokens", validation.to_python(max_tokens), 1, models.target.max_context)
    is_array = isinstance(temperature, jax.Array | np.ndarray | list | tuple)
    params = _params(models, max_tokens, 1.0 if is_array else temperature, options)
    rows = _rows(models, token_ids, lengths, seeds, temperature if is_array else params.temperature)

    (depth,) = candidate_depths(config.depth, models.drafter.max_depth, may_vary=False)
    pair = programs.with_final_drafter(step.Models(models.target, models.drafter), depth, adapts=config.depth == "auto")
    structure, weights = programs.flatten(pair)
    banned = bad_words.tokenize(params.bad_words or (), models.tokenizer)
    request = Request([], params, max_length=0, eos_token_ids=models.defaults.eos_token_ids, bad_words=banned)
    shared = pack_request(request, 0, 0, models.target.vocab_size)
    greedy = sampler_arrays(dataclasses.replace(params, temperature=0), models.target.vocab_size)
    sampling = programs.sampling_settings(config, models.target.vocab_size, rows.token_ids.shape[1] + max_tokens)
    bucket = step.Bucket(depth + 1, SamplerMode.FULL, top_logprobs=0, deepest=depth, **sampling)
    with default_array_rules():
        return _rollout(weights, rows, shared, greedy, structure, bucket, max_tokens)


def _params(
    models: LoadedModels, max_tokens: int, temperature: float | None, options: dict[str, Any]
) -> SamplingParams:
    validation.known_names(options, SAMPLING_OPTIONS)
    given = SamplingParams(max_tokens=max_tokens, temperature=temperature, **options)
    params = resolve_params(dataclasses.replace(given, seed=0, logprobs=0), models)
    for name, advice in NOT_FOR_ROLLOUTS.items():
        if params.stop if name == "stop" else getattr(given, name) != getattr(SamplingParams, name):
            raise OptionError(f"rollout does not take {name}. {advice}")
    return params


def _rows(models: LoadedModels, token_ids: Any, lengths: Any, seeds: Any, temperature: Any) -> Rows:
    token_ids = arguments.integers("token_ids", token_ids, "[batch, length]")
    (batch, width), target = token_ids.shape, models.target
    if isinstance(seeds, list | tuple | range) and all(map(validation.is_integer, seeds)):
        seeds = np.array([int(seed) % 2**64 for seed in seeds], np.uint64)  # No one NumPy type holds every seed.
    lengths, seeds = (
        arguments.integers(*named, "[batch]", batch) for named in [("lengths", lengths), ("seeds", seeds)]
    )
    arguments.check_range("lengths", lengths, 1, min(width, target.max_context - 1))
    if arguments.is_known(lengths):
        is_prompt = np.arange(width) < np.asarray(lengths)[:, None]
        arguments.check_range("token_ids", token_ids, 0, target.vocab_size - 1, is_prompt)
        audio = models.placeholder
        if audio and arguments.is_known(token_ids) and audio.token_id in np.asarray(token_ids)[is_prompt]:
            raise PromptError("token_ids holds the audio placeholder, but rollout takes no audio. Use an Engine.")

    temperatures = temperature if isinstance(temperature, jax.Array) else np.asarray(temperature)
    if temperatures.shape not in ((), (batch,)):
        raise OptionError(f"temperature must be a number or an array [{batch}], not {list(temperatures.shape)}.")
    for one in np.ravel(temperatures).tolist() if arguments.is_known(temperatures) else ():
        validation.real("temperature", one, 0, LARGE)
    arrays = np if isinstance(seeds, np.ndarray) else jnp
    high = seeds >> 32 if seeds.dtype.itemsize == 8 else arrays.where(seeds < 0, -1, 0)  # A negative seed is mod 2**64.
    words = arrays.stack([seeds.astype(np.uint32), high.astype(np.uint32)], axis=1)
    return Rows(token_ids.astype(np.int32), lengths.astype(np.int32), words, temperatures.astype(np.float32))


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _rollout(
    weights: list[jax.Array],
    rows: Rows,
    shared: Sequences,
    greedy: dict[str, jax.Array],
    structure: programs.Structure,
    bucket: step.Bucket,
    max_tokens: int,
) -> Rollout:
    """`shared` has the options of every request. `greedy` replaces its `options` in a row whose temperature is 0."""
    weights, rows = jax.lax.stop_gradient((weights, rows))
    rows = rows._replace(temperatures=jnp.broadcast_to(rows.temperatures, rows.lengths.shape))

    def run(weights: list[jax.Array], rows: Rows) -> Rollout:
        models = structure.merge(weights)
        requests = _requests(models, rows, shared, greedy, max_tokens)
        return loop.generate(
            models, requests, min(rows.token_ids.shape[1], requests.tokens.shape[1]), max_tokens, bucket
        )

    count = structure.merge(weights).target.head.shards.count
    function = meshes.tensor_parallel(run, count, structure.specs) if count > 1 else meshes.data_parallel(run)
    results = meshes.with_auto_axes(function, weights, rows, jax.P())
    return results._replace(steps=results.steps.max())


def _requests(
    models: step.Models, rows: Rows, shared: Sequences, greedy: dict[str, jax.Array], max_tokens: int
) -> Sequences:
    """Returns the rows as the step takes them. A row whose traced values are invalid is finished from the start."""
    (batch, width), target = rows.token_ids.shape, models.target
    context = min(width + max_tokens, target.max_context)
    tokens = jnp.where(jnp.arange(width) < rows.lengths[:, None], rows.token_ids, 0)
    is_valid = (rows.lengths >= 1) & (rows.lengths <= min(width, context - 1)) & (rows.temperatures >= 0)
    is_valid &= ((tokens >= 0) & (tokens < target.vocab_size)).all(axis=1)
    lengths = jnp.where(is_valid, rows.lengths, 1)

    def with_options(temperature: jax.Array) -> Sequences:
        options = jax.tree.map(functools.partial(jnp.where, temperature > 0), shared.options, greedy)
        return shared._replace(options=options | {"temperature": temperature})

    return jax.vmap(with_options)(rows.temperatures)._replace(
        tokens=jnp.pad(jnp.where(is_valid[:, None], tokens, 0), ((0, 0), (0, max_tokens)))[:, :context],
        length=lengths,
        finished=~is_valid,
        prompt_length=lengths,
        max_length=jnp.minimum(lengths + max_tokens, context),
        serial=1 + jnp.arange(batch),
        key=noise.first_sample_keys(rows.seeds),
    )
