"""Finds out what kind of checkpoint a location holds."""

import os

from jaxspec.convert.checkpoints import adapter, speech
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.checkpoints.drafts import DraftCheckpoint, find_format
from jaxspec.convert.files import manifest
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tokenizer import check_same_tokens
from jaxspec.errors import CheckpointError, OptionError


def open_model(source: Source, base: str | os.PathLike | None = None) -> Checkpoint:
    """Opens a model, a speech model or a LoRA adapter. `base` overrides the base model that an adapter names."""
    manifest.read(source)  # If the folder has a newer format version, report that before any other error.
    if source.has(adapter.CONFIG):
        return adapter.AdapterCheckpoint(source, base)
    if base is not None:
        raise OptionError(f"base applies to LoRA adapters, but {source.name} has no {adapter.CONFIG}.")
    return speech.SpeechCheckpoint(source) if speech.recognises(source.config) else Checkpoint(source)


def open_draft(source: Source, target: Checkpoint) -> Checkpoint | DraftCheckpoint:
    """Opens a smaller draft model, or a drafter that was trained for the target."""
    manifest.read(source)
    if not source.has(adapter.CONFIG):
        if speech.recognises(source.config):
            raise CheckpointError(f"{source.name} is a speech model, which cannot be a draft. Pass it as the model.")
        if find_format(source):
            return DraftCheckpoint(source, target)
    model = open_model(source)
    model.choose_context(target.max_context)
    check_same_tokens(target.tokenizer, model.tokenizer, target.name, model.name)
    return model


def resolve_draft(draft: str | os.PathLike | None, target: Checkpoint) -> str | Source | None:
    """Resolves the `draft` option to None, "auto", "mtp", "self", "ngram" or the `Source` of a draft.

    For a converted folder, "auto" means the default draft in its manifest.
    """
    if draft == "auto" and (converted := target.manifest):
        if converted.default_draft == manifest.BUNDLED:
            return target.source.open_subfolder(manifest.BUNDLED, "bundled draft")
        return None if converted.default_draft == "none" else converted.default_draft
    if draft is None or (isinstance(draft, str) and draft in ("auto", "mtp", "self", "ngram")):
        return draft
    return target.source.open_related(draft, None, "draft")


def check_self_draft(quantize: str | None) -> None:
    if quantize == "int4":
        raise OptionError(
            'draft="self" is a 4-bit copy, so it cannot speed up a target with quantize="int4". Drop quantize to keep '
            "the exact output, or name another draft."
        )


def open_self_draft(target: Checkpoint) -> Checkpoint:
    """Returns the 4-bit copy that a converted folder bundles, or else the target itself, to be rounded as it loads."""
    if target.manifest and target.manifest.default_draft == "self":
        copy = open_model(target.source.open_subfolder(manifest.BUNDLED, "bundled draft"))
        copy.choose_context(target.max_context)
        return copy
    return target


def missing_head(target: Checkpoint) -> CheckpointError:
    return CheckpointError(
        f'{target.name} has no MTP head, or turns it off. Use draft="ngram", train a head with `jaxspec train`, or '
        "name a smaller model or a draft that was trained for this one, such as a Gemma 4 assistant."
    )
