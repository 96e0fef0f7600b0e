"""Finds the kind of audio tower in a NeMo SpeechLM export."""

from collections.abc import Collection
from typing import Any

from jaxspec.convert.audio import conformer, transcribe
from jaxspec.convert.audio.perception_fields import ConfigBlock
from jaxspec.convert.names import Plan
from jaxspec.layers.weights import Compute


def is_transcribe(fields: dict[str, Any]) -> bool:
    return transcribe.recognises(ConfigBlock(fields))


def plan(fields: dict[str, Any], stored: Collection[str], hidden: int, compute: Compute) -> Plan:
    """Returns the plan of the audio tower, which feeds a decoder of width `hidden`.

    `fields` is the export's full config.json, and `stored` holds its tensor names.
    """
    config = ConfigBlock(fields)
    config.require("speaker_encoder", None, {})
    # `rote` is a time embedding. It stores no tensor, so only the config shows that it is used.
    config.block("perception", {}).require("rote", None, {})
    kind = transcribe if is_transcribe(fields) else conformer
    return kind.plan(config, stored, hidden, compute)
