"""Opens the checkpoints of drafters that were trained for one target and cannot run alone."""

import warnings
from typing import Any

from jaxspec.convert import weights
from jaxspec.convert.drafters import dflash, dflash2, dspark, eagle3, gemma4_assistant, trained_head
from jaxspec.convert.drafters.pairing import OtherTargetError, Pairing
from jaxspec.convert.files.quantised import schemes
from jaxspec.convert.files.source import Source
from jaxspec.convert.names import Plan
from jaxspec.errors import CheckpointError, JaxspecWarning
from jaxspec.layers.weights import SHAPES_ONLY, Compute
from jaxspec.utils.validation import is_integer

# Each format is a module with NAME, recognises(fields) and plan(pairing, compute). The first that recognises a config
# reads it, so DFlash follows its variants.
FORMATS = (trained_head, dspark, dflash2, dflash, eagle3, gemma4_assistant)


def find_format(source: Source) -> Any:
    """Returns the module in `FORMATS` that recognises the config, or None if it describes an ordinary model."""
    found = next((one for one in FORMATS if one.recognises(source.config)), None)
    if found is None and "speculators_model_type" in source.config:
        method = source.config["speculators_model_type"]
        raise CheckpointError(
            f"{source.name} is a speculators {method!r} draft. Only eagle3, dflash, dflash2 and dspark are supported."
        )
    return found


class DraftCheckpoint:
    """Opens a drafter and checks it against the target's config, so errors come before the target's weights load."""

    def __init__(self, source: Source, target: Any, *, warn: bool = True):
        """`target` is a `Checkpoint`."""
        self.source, self._format, self._pairing = source, find_format(source), Pairing(source, target)
        self.kind: str = self._format.NAME
        schemes.read_scheme(source)
        try:
            plan = self.plan(SHAPES_ONLY)
        except OtherTargetError as error:
            raise CheckpointError(
                f"The {self._format.NAME} {source.name} was made for another target and does not fit {target.name}: "
                f"{error}."
            ) from None
        except Exception as error:  # This catches our own errors and anything that transformers' validators raise.
            reason = f"its config.json lacks {error}." if isinstance(error, KeyError) else error
            raise CheckpointError(f"The {self._format.NAME} {source.name} cannot be used: {reason}") from error
        weights.locate(plan, self.tensors)
        for note in filter(None, [self._pairing.warning, *self._pairing.notes]) if warn else ():
            warnings.warn(f"The {self.kind} {source.name} {note}", JaxspecWarning, stacklevel=1)

    @property
    def tensors(self) -> Any:
        return self._pairing.tensors

    @property
    def trained_for_other_weights(self) -> bool:
        return self._pairing.warning is not None

    @property
    def max_context(self) -> int | None:
        """Returns the context length that the drafter's config states, if any. The drafter still runs beyond it."""
        blocks = self.source.config, *self.source.config.values()
        limits = (block.get("max_position_embeddings") for block in blocks if isinstance(block, dict))
        return next(filter(is_integer, limits), None)

    @property
    def portable_fields(self) -> dict[str, Any]:
        return self._pairing.fields

    def plan(self, compute: Compute) -> Plan:
        return self._format.plan(self._pairing, compute)
