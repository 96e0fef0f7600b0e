"""A backend for lm-evaluation-harness. `python -m jaxspec.lm_eval` is its command line, with `--model jaxspec`.

Tokenization, truncation and windows follow the harness's transformers backend, so that their scores can be compared.
"""

import collections
import itertools
import logging
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jinja2

from jaxspec.engine.engine import Engine
from jaxspec.errors import CheckpointError, JaxspecError, OptionError, brief
from jaxspec.loaded_models import LoadedModels
from jaxspec.sampling_params import UNFILTERED, SamplingParams
from jaxspec.utils import validation
from jaxspec.utils.progress import progress_bar

try:
    import lm_eval.models  # noqa: F401  The harness's own backends are lost if another one is registered first.
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise ImportError(f"jaxspec.lm_eval needs lm-eval ({error}). Run pip install 'jaxspec[lm-eval]'.") from error

logger = logging.getLogger("jaxspec")
DEFAULT_DEVICE = "cuda:0"  # The harness's command line passes this unless it is told otherwise, even without a GPU.
TASK_OPTIONS = ("temperature", "seed", *UNFILTERED)  # A task's generation_kwargs may set these sampling options.
SLICE = 256  # The engine gets this many prompts at a time.


@register_model("jaxspec")
class JaxspecLM(TemplateLM):
    """Runs the harness's tasks on an engine. `pretrained` is an `Engine`, or a model for one with these `options`.

    The named keywords mean what they do in the transformers backend. `max_length` sets `max_context`, and `batch_size`
    sets `max_batch`, which with "auto" is `max_batch_size` or else the engine's default.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike | LoadedModels | Engine,
        *,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        max_length: int | None = None,
        device: str | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        think_end_token: str | None = None,
        trust_remote_code: bool = False,  # The harness passes on the permission that a data set needs. No model does.
        **options: Any,
    ):
        super().__init__()
        _check_device(device)
        if not isinstance(think_end_token, str | None):
            raise OptionError(f'think_end_token must be text, such as "</think>", not {brief(think_end_token)}.')
        sizes = {"max_batch": _max_batch(batch_size, max_batch_size), "max_context": max_length}
        for (name, size), alias in zip(sizes.items(), ("batch_size", "max_length"), strict=True):
            if size is not None and options.setdefault(name, size) != size:
                raise OptionError(f"{alias} ({size}) sets {name}, which is given as {options[name]}. Make them agree.")
        if isinstance(pretrained, Engine) and options:
            raise OptionError(f"This engine is built already, so pass {min(options)} to jaxspec.Engine instead.")
        self.engine = pretrained if isinstance(pretrained, Engine) else Engine(pretrained, **options)
        if self.engine.tokenizer is None:
            raise CheckpointError("The harness's tasks are text, and this model has no tokenizer files.")
        self.tokenizer, self.max_length = self.engine.tokenizer, self.engine.max_context
        self._add_bos_token = validation.boolean_or_none("add_bos_token", add_bos_token) is not False
        self._prefix_token_id, self._think_end_token = prefix_token_id, think_end_token
        self._chat_template_args = dict(chat_template_args or {})

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands for an empty context."""
        for token in self._prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id:
            if token is not None:
                return token
        raise OptionError("This tokenizer has neither a BOS nor an EOS token to start a text. Set prefix_token_id.")

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # A rendered chat may start with its own BOS token.
            first = self.tokenizer.decode(self.prefix_token_id)
            add_special_tokens = self._add_bos_token and not string.startswith(first)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        try:
            return self.tokenizer.apply_chat_template(
                chat_history, tokenize=False, **ending, **self._chat_template_args
            )
        except (jinja2.TemplateError, ValueError) as error:
            raise JaxspecError(f"The model's chat template refused the task's messages: {error}") from None

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Takes (cache key, context, continuation) triples. Those with the same context share one pass over it."""
        groups: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)
        for index, (_, context, continuation) in enumerate(requests):
            if len(continuation) > self.max_length:
                raise OptionError(
                    f"A continuation of {len(continuation)} tokens exceeds max_length ({self.max_length})."
                )
            groups[tuple(_last(context, self.max_length + 1 - len(continuation)))].append(index)
        contexts = sorted(groups)  # Contexts with the same few-shot examples then run while those are still cached.
        indices = [groups[context] for context in contexts]
        continuations = [[requests[index][2] for index in group] for group in indices]
        scores = _in_slices(self.engine.score, contexts, continuations, disable_tqdm)
        results = {}
        for index, score in zip(itertools.chain(*indices), itertools.chain.from_iterable(scores), strict=True):
            results[index] = score.logprob, score.is_greedy
            if key := requests[index][0]:
                self.cache_hook.add_partial("loglikelihood", key, results[index])
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        documents = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1))
            for request in requests
        ]
        triples: Any = [(None, *make_disjoint_window(window)) for windows in documents for window in windows]
        scores = iter(self._loglikelihood_tokens(triples, disable_tqdm))
        totals = [sum(logprob for logprob, _ in itertools.islice(scores, len(windows))) for windows in documents]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        params, prompts = [self._sampling_params(request.args[1]) for request in requests], []
        for request, one in zip(requests, params, strict=True):
            if (room := self.max_length - (one.max_tokens or 0)) < 1:
                raise OptionError(f"max_gen_toks ({one.max_tokens}) must be less than max_length ({self.max_length}).")
            prompts.append(_last(self.tok_encode(request.args[0]) or [self.prefix_token_id], room))
        completions, texts = _in_slices(self.engine.generate, prompts, params, disable_tqdm), []
        for request, one, completion in zip(requests, params, completions, strict=True):
            if completion.error:
                raise JaxspecError(f"Document {request.doc_id} of {request.task_name} failed: {completion.error}")
            # The transformers backend decodes the output alone, which drops the space that SentencePiece starts with.
            text = self.tokenizer.decode(completion.token_ids, skip_special_tokens=True)
            texts.append(postprocess_generated_text(text, one.stop, self._think_end_token))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _sampling_params(self, generation_kwargs: dict[str, Any]) -> SamplingParams:
        """Returns the task's options. A penalty or filter that it leaves out is off, whatever the checkpoint sets."""
        options = dict(normalize_gen_kwargs(generation_kwargs))
        stops = list(filter(None, handle_stop_sequences(options.pop("until"), self.tokenizer.eos_token)))
        max_tokens, samples = options.pop("max_gen_toks"), options.pop("do_sample")
        if options.pop("num_beams", 1) != 1:
            raise OptionError("The task asks for beam search, which jaxspec does not have. Set num_beams=1.")
        validation.known_names(options, TASK_OPTIONS)
        defaults: dict[str, Any] = UNFILTERED | {"temperature": 1.0 if samples else 0.0}
        if samples and self.engine.config.seed is None:
            defaults["seed"] = random.getrandbits(63)  # The harness's --seed has seeded this generator.
        # A special token is not part of the text that stop strings are found in.
        special = [token for token, one in self.tokenizer.added_tokens_decoder.items() if one.content in stops]
        return SamplingParams(max_tokens=max_tokens, stop=stops, stop_token_ids=special, **defaults | options)


def _in_slices(run: Callable[..., list[Any]], prompts: list[Any], others: list[Any], is_quiet: bool) -> Iterator[Any]:
    """Yields `run`'s result for each prompt. Slices bound the memory, and let the harness cache an interrupted run."""
    with progress_bar(len(prompts), " prompts", False if is_quiet else None) as bar:
        for start in range(0, len(prompts), SLICE):
            results = run(prompts[start : start + SLICE], others[start : start + SLICE], progress=False)
            bar.update(len(results))
            yield from results


def _last(tokens: list[int], count: int) -> list[int]:
    if len(tokens) > count:
        logger.warning("Only the last %d of a context's %d tokens fit within max_length.", count, len(tokens))
    return tokens[-count:]


def _max_batch(batch_size: int | str | None, max_batch_size: int | None) -> int | None:
    if batch_size is None or str(batch_size).partition(":")[0] == "auto":
        return max_batch_size
    return validation.integer("batch_size", int(batch_size) if str(batch_size).isdecimal() else batch_size, 1)


def _check_device(device: str | None) -> None:
    platform = jax.default_backend()
    if device not in (None, DEFAULT_DEVICE, "cuda" if platform == "gpu" else platform):
        raise OptionError(
            f"device is {brief(device)}, but JAX runs on its first {platform}. Choose the device with JAX_PLATFORMS "
            "or CUDA_VISIBLE_DEVICES."
        )


if __name__ == "__main__":
    cli_evaluate()
