"""From an engine's `model`, `draft` and `dtype` to modules with weights."""

import os

import jax
import jax.numpy as jnp

from jaxspec.convert.checkpoint import Checkpoint
from jaxspec.convert.tokenizer import check_same_tokens
from jaxspec.drafters.base import Drafter
from jaxspec.drafters.draft_model import DraftModel
from jaxspec.drafters.ngram import NGram
from jaxspec.drafters.none import NoDrafter
from jaxspec.errors import CheckpointError, OptionError
from jaxspec.layers.weights import Compute
from jaxspec.ops.kernels import Kernels
from jaxspec.step import Models
from jaxspec.targets.base import Target

DTYPES = ("auto", "float32", "bfloat16")


def load_models(
    checkpoint: Checkpoint,
    draft: str | os.PathLike | Drafter | None,
    depth: int,
    dtype: str,
    kernels: Kernels,
    device: jax.Device,
) -> Models:
    """The draft is checked first: its faults should not wait for the target's weights."""
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise OptionError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    weight_dtype = None if dtype == "auto" else jnp.dtype(dtype)

    def load(source: Checkpoint) -> Target:
        # A CPU widens 16-bit weights as it reads them, which gives float32 results at 16-bit bandwidth.
        activations = jnp.dtype("float32") if device.platform == "cpu" else weight_dtype or source.stored_dtype
        return source.load(Compute(kernels, activations), weight_dtype)

    drafter: Drafter
    if draft is None or isinstance(draft, Drafter):
        drafter = NoDrafter() if draft is None else draft
    elif not isinstance(draft, str | os.PathLike):
        raise OptionError(f'draft must be None, "auto", "ngram", a hub id, a folder or a Drafter, not {draft!r}.')
    elif draft in ("auto", "ngram"):
        drafter = NGram()
    elif draft == "mtp":
        raise CheckpointError(f'{checkpoint.name} has no MTP head. Use draft="ngram", or name a smaller model.')
    else:
        source = Checkpoint(draft, role="draft")
        check_same_tokens(checkpoint.tokenizer, source.tokenizer, checkpoint.name, source.name)
        drafter = DraftModel(load(source))
    return Models(load(checkpoint), drafter if depth else NoDrafter())
