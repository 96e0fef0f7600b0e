"""Finds the kind of audio tower in a NeMo SpeechLM export."""

from collections.abc import Collection
from typing import Any

from jaxspec.convert.audio import conformer, transcribe
from jaxspec.convert.audio.perception_fields import Block
from jaxspec.convert.names import Plan
from jaxspec.layers.weights import Compute


def is_transcribe(fields: dict[str, Any]) -> bool:
    return transcribe.recognises(Block(fields))


def plan(fields: dict[str, Any], stored: Collection[str], hidden: int, compute: Compute) -> Plan:
    """The tower for an export's whole config.json and tensor names, feeding a decoder of width `hidden`."""
    config = Block(fields)
    config.require("speaker_encoder", None, {})
    config.block("perception", {}).require("rote", None, {})  # A time embedding, which stores no tensor.
    kind = transcribe if is_transcribe(fields) else conformer
    return kind.plan(config, stored, hidden, compute)
