"""Checkpoints that are not models of their own, but drafters that were trained for one target."""

import warnings
from typing import Any

from jaxspec.convert import weights
from jaxspec.convert.drafters import dflash, eagle3, gemma4_assistant, trained_head
from jaxspec.convert.drafters.pairing import OtherTargetError, Pairing
from jaxspec.convert.files import fp8
from jaxspec.convert.files.source import Source
from jaxspec.convert.names import Plan
from jaxspec.errors import CheckpointError, JaxspecWarning
from jaxspec.layers.weights import SHAPES_ONLY, Compute
from jaxspec.utils.validation import is_integer

# Each has NAME, recognises(fields) and plan(pairing, compute).
FORMATS = (trained_head, dflash, eagle3, gemma4_assistant)


def find_format(source: Source) -> Any:
    """None if the config describes an ordinary model."""
    found = next((one for one in FORMATS if one.recognises(source.config)), None)
    if found is None and "speculators_model_type" in source.config:
        method = source.config["speculators_model_type"]
        raise CheckpointError(f"{source.name} is a speculators {method!r} draft. Only eagle3 and dflash are supported.")
    return found


class DraftCheckpoint:
    """Opening one checks it against the target's config, so its faults do not wait for the target's weights."""

    def __init__(self, source: Source, target: Any, *, warn: bool = True):
        """`target` is a `Checkpoint`."""
        self.source, self._format, self._pairing = source, find_format(source), Pairing(source, target)
        self.kind: str = self._format.NAME
        fp8.block_size(source.config, source.name)
        try:
            plan = self.plan(SHAPES_ONLY)
        except OtherTargetError as error:
            raise CheckpointError(
                f"The {self._format.NAME} {source.name} was made for another target than {target.name}: {error}."
            ) from None
        except Exception as error:  # Besides our refusals: whatever transformers' validators raise.
            reason = f"its config.json lacks {error}." if isinstance(error, KeyError) else error
            raise CheckpointError(f"The {self._format.NAME} {source.name} cannot be used: {reason}") from error
        weights.locate(plan, self.tensors)
        if warn and self._pairing.doubt:
            warnings.warn(f"The {self.kind} {source.name} {self._pairing.doubt}", JaxspecWarning, stacklevel=1)

    @property
    def tensors(self) -> Any:
        return self._pairing.tensors

    @property
    def fits_other_weights(self) -> bool:
        return self._pairing.doubt is not None

    @property
    def max_context(self) -> int | None:
        """That which its config states. It runs past it."""
        blocks = self.source.config, *self.source.config.values()
        limits = (block.get("max_position_embeddings") for block in blocks if isinstance(block, dict))
        return next(filter(is_integer, limits), None)

    @property
    def portable_fields(self) -> dict[str, Any]:
        return self._pairing.fields

    def plan(self, compute: Compute) -> Plan:
        return self._format.plan(self._pairing, compute)
