"""An engine's options, and the sizes of its KV cache that follow from them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxspec.errors import OptionError, brief
from jaxspec.utils import validation
from jaxspec.utils.options import BOOLEAN, SEED, UNCHECKED, Kind, Options, choice, integer, option, options_of

MAX_DEPTH = 64
DTYPES = ("auto", "float32", "bfloat16")
QUANTIZE_CHOICES = ("auto", "none", "int8", "int4")
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")
PAGE_SIZE = 16
NULL_PAGE = 0  # This page pads every page table and belongs to no request, so stray writes to it are harmless.


def check_draft(name: str, draft: Any) -> Any:
    """Returns None for "none". The code that opens a draft checks any other value."""
    return None if isinstance(draft, str) and draft.lower() == "none" else draft


def check_dtype(name: str, dtype: Any) -> str:
    """Returns the name of a dtype, which may be a type of JAX, NumPy or PyTorch."""
    spelled = "auto" if dtype is None else getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    return validation.one_of(name, spelled, DTYPES)


def _check_depth(name: str, depth: Any) -> int | str:
    if depth is None or depth == "auto":
        return "auto"
    if isinstance(depth, str):
        raise OptionError(f'depth must be "auto" or an integer from 0 to {MAX_DEPTH}, not {brief(depth)}.')
    return validation.integer(name, depth, 0, MAX_DEPTH)


def _check_function(name: str, value: Any) -> Any:
    if not callable(value):
        raise OptionError(f"{name} must be a function, not {brief(value)}.")
    return value


@dataclasses.dataclass(frozen=True)
class EngineConfig(Options):
    """The options of `Engine`. A size that is None gets its default once the model and the device are known."""

    draft: Any = option(
        "auto",
        Kind(check_draft),
        'The drafter: "none" for plain decoding, "mtp" for the checkpoint\'s own head, "self" for a 4-bit copy of '
        'the model, "ngram", the hub id or folder of a draft, or a Drafter. "auto" takes a converted folder\'s '
        'default, else the MTP head, else "self" where that is fast and fits, else n-grams.',
    )
    _: dataclasses.KW_ONLY
    depth: int | str = option(
        "auto",
        Kind(_check_depth, {"type": lambda word: int(word) if word.isdecimal() else word}),
        'Draft tokens per step. The default, "auto", follows measured step times and acceptance, down to 0.',
    )
    dtype: str = option(
        "auto", Kind(check_dtype, {"choices": DTYPES}), 'The type of the weights. "auto" keeps them as stored.'
    )
    quantize: str | None = option(
        "auto",
        choice(*QUANTIZE_CHOICES, if_none="none"),
        '"auto" gives a 16-bit drafter int8 weights where that is faster, which cannot change the output. "int8" and '
        '"int4" quantise the target too, which does change it. For a folder that was converted with one of those, '
        '"auto" means that one.',
    )
    max_context: int | None = option(
        None,
        integer(2),
        "The most tokens in a prompt and its output together. The default is the model's limit, or with "
        "LongRoPE its original context.",
    )
    max_batch: int | None = option(
        None, integer(1), "The most requests that run at once. The default is up to 8 on a CPU, and 32 on a GPU."
    )
    cache_tokens: int | None = option(
        None, integer(1), "The KV cache's size. The default is max_batch x max_context, within a share of the memory."
    )
    chunk_tokens: int | None = option(
        None, integer(1), "Prompt tokens per forward pass. The default is 128 on a CPU, and 512 elsewhere."
    )
    reuse_prefixes: bool = option(
        True,
        BOOLEAN,
        "Whether a request may reuse the KV cache of an earlier one with the same prefix, and look up drafts in the "
        "text of other requests.",
    )
    tensor_parallel: int = option(1, integer(1), "How many devices share the model and its KV cache.")
    kernels: str = option(
        "auto",
        choice("auto", "xla", "cpu", "pallas", "pallas-interpret"),
        '"auto" takes the fastest kernels that run here. Any other choice runs or raises.',
    )
    revision: str | None = option(None, UNCHECKED, "The model's branch, tag or commit on the hub.")
    seed: int | None = option(
        None, SEED, "Makes a run repeatable. Each request without a seed of its own draws a different one from this."
    )
    logprobs_mode: str = option(
        "raw_logprobs",
        choice(*LOGPROBS_MODES),
        "An output token's logprobs are the model's own by default. With \"processed_logprobs\" they are those of the "
        "distribution that it was drawn from: after the bias, penalties, temperature and filters.",
    )
    logits_processor: Callable[..., Any] | None = option(
        None,
        Kind(_check_function, flag=None),
        "A JAX function of (logits, token_ids, length, prompt_length) that returns new logits for one position.",
    )


# Where one call or command takes both engine and sampling options, `seed` is the sampling option.
ENGINE_OPTIONS = tuple(name for name in options_of(EngineConfig) if name != "seed")
# These options decide which weights are loaded, and how. The others belong to one engine.
LOADING_OPTIONS = ("draft", "dtype", "quantize", "tensor_parallel", "kernels", "revision")


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclasses.dataclass(frozen=True)
class CacheConfig:
    """The sizes of all device state. A page id names the same positions in every layer of the target and the drafter.

    A slot holds the state of one request that lies outside its pages: its tokens, sliding windows and recurrent states.
    """

    pages: int  # The usable pages have the ids from 1 to this.
    slots: int
    max_context: int
    longest_write: int  # A forward pass runs at most this many tokens of a request: a prompt chunk, or depth + 1.
    spare_slots: int = 0  # Running requests must leave this many slots for prefix cache snapshots.
    reuse_prefixes: bool = False  # If this is false, no state of one request may serve another.

    @property
    def max_batch(self) -> int:
        return self.slots - self.spare_slots

    @property
    def cache_tokens(self) -> int:
        return self.pages * PAGE_SIZE

    @property
    def table_width(self) -> int:
        return pages_for(self.max_context)
