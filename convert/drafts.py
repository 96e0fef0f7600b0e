"""Checkpoints that are not models of their own, but drafters that were trained for one target."""

from typing import Any

from jaxspec.convert import dflash, eagle3, gemma4_assistant, weights
from jaxspec.convert.names import Plan
from jaxspec.convert.pairing import OtherTargetError, Pairing
from jaxspec.convert.source import Source
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import SHAPES_ONLY, Compute

FORMATS = (dflash, eagle3, gemma4_assistant)  # Each has NAME, recognises(fields) and plan(pairing, compute).


def find_format(source: Source) -> Any:
    """None if the config describes an ordinary model."""
    found = next((one for one in FORMATS if one.recognises(source.config)), None)
    if found is None and "speculators_model_type" in source.config:
        method = source.config["speculators_model_type"]
        raise CheckpointError(f"{source.name} is a speculators {method!r} draft. Only eagle3 and dflash are supported.")
    return found


class DraftCheckpoint:
    """Opening one checks it against the target's config, so its faults do not wait for the target's weights."""

    def __init__(self, source: Source, target_name: str, target_config: Any):
        self._format, self._pairing = find_format(source), Pairing(source, target_config)
        try:
            plan = self.plan(SHAPES_ONLY)
        except OtherTargetError as error:
            raise CheckpointError(
                f"The {self._format.NAME} {source.name} was made for another target than {target_name}: {error}."
            ) from None
        except Exception as error:  # Besides our refusals: whatever transformers' validators raise.
            reason = f"its config.json lacks {error}." if isinstance(error, KeyError) else error
            raise CheckpointError(f"The {self._format.NAME} {source.name} cannot be used: {reason}") from error
        weights.locate(plan, self.tensors)

    @property
    def tensors(self) -> Any:
        return self._pairing.tensors

    def plan(self, compute: Compute) -> Plan:
        return self._format.plan(self._pairing, compute)
