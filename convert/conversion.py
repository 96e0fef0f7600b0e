"""Converts any supported checkpoint into a self-contained folder."""

import dataclasses
import math
import os
import shutil
from pathlib import Path

from jaxspec.config import QUANTIZE_CHOICES, check_draft
from jaxspec.convert import verification, weights
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.checkpoints.drafts import DraftCheckpoint
from jaxspec.convert.checkpoints.opening import check_self_draft, missing_head, open_draft, open_model, resolve_draft
from jaxspec.convert.contents import Contents
from jaxspec.convert.drafters import trained_head
from jaxspec.convert.files import manifest, staging
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.torch_files import import_torch
from jaxspec.convert.names import Plan
from jaxspec.convert.report import Report
from jaxspec.errors import CheckpointError, OptionError, OutputError
from jaxspec.layers.weights import SHAPES_ONLY
from jaxspec.numerics.quantization import TARGET_BITS
from jaxspec.utils import validation
from jaxspec.utils.jax_settings import default_jax_settings
from jaxspec.utils.progress import progress_bar

DRAFTER_LABELS = {"none": "none", "mtp": "its own MTP head", "self": "a 4-bit copy of itself", "ngram": "n-grams"}
DRAFTER_LABELS["auto"] = "a 4-bit copy of itself or n-grams, chosen as it loads"


@default_jax_settings()
def convert_checkpoint(
    source: str | os.PathLike,
    out: str | os.PathLike,
    draft: str | os.PathLike | None = "auto",
    *,
    dtype: str = "auto",
    quantize: str | None = None,
    verify: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    base: str | os.PathLike | None = None,
    revision: str | None = None,
    progress: bool | None = None,
) -> Report:
    """Writes a folder that `Engine(out)` loads without the source, PyTorch or the network.

    Args:
        source: A hub id, a folder, or one weight file in a folder. It may be a LoRA adapter, or be quantised.
        out: The folder to write. It appears only once it is complete.
        draft: The folder's default draft, as `Engine` takes it. A hub id or folder is converted and bundled, and so is
            the 4-bit copy that "self" stands for.
        dtype: "auto" keeps the weights as stored; "float32"; "bfloat16".
        quantize: "int8" or "int4" stores the weights that this option gives an `Engine`, and makes it the folder's
            default.
        verify: Compare the result with transformers, layer by layer, before it is put in place. It needs PyTorch.
        dry_run: Write nothing, and build the report from the tensor headers alone.
        overwrite: Replace an earlier converted folder.
        base: For an adapter, the model to merge it into, in place of the one that it names.
        revision: The source's branch, tag or commit on the hub.
        progress: Show or hide the progress bar. By default it shows in a terminal or a notebook.
    """
    verify, dry_run = validation.boolean("verify", verify), validation.boolean("dry_run", dry_run)
    overwrite = validation.boolean("overwrite", overwrite)
    weight_dtype, path = weights.parse_dtype(dtype), staging.output_path(out)
    quantize = None if quantize is None else validation.one_of("quantize", quantize, QUANTIZE_CHOICES)
    progress = validation.boolean_or_none("progress", progress)
    if verify and dry_run:
        raise OptionError("verify needs the weights, which dry_run does not read. Choose one of them.")
    if verify:
        import_torch("verify")
    _check_output(path, overwrite or dry_run)

    target = open_model(Source(source, revision, "source", headers_only=dry_run), base)
    choice = resolve_draft(check_draft("draft", draft), target)
    bundled = open_draft(choice, target) if isinstance(choice, Source) else None
    head = _plan_head(target, choice)
    plans = target.plan(SHAPES_ONLY), head, target.plan_tower(SHAPES_ONLY)
    parts: dict[str, tuple[Checkpoint | DraftCheckpoint, Contents]] = {}
    if quantize not in TARGET_BITS:
        quantize = target.manifest.quantize if target.manifest and quantize != "none" else None
    parts[""] = target, Contents.of(target, [*filter(None, plans)], weight_dtype, quantize)
    if choice == "self":
        check_self_draft(quantize)
        copy = Contents.of(target, plans[:1], weight_dtype, "int4")
        parts[f"{manifest.BUNDLED}/"] = target, dataclasses.replace(copy, skipped={})
    if bundled:
        parts[f"{manifest.BUNDLED}/"] = bundled, Contents.of(bundled, [bundled.plan(SHAPES_ONLY)], weight_dtype)
    default = manifest.BUNDLED if isinstance(choice, Source) else choice or "none"
    if (label := default) == "auto":
        label = "mtp" if head else "ngram" if quantize or target.tensors.quantised_bits else "auto"
    drafter = _describe(bundled) if bundled else DRAFTER_LABELS[label]
    report = _report(path, target, drafter, {prefix: contents for prefix, (_, contents) in parts.items()})
    for one in target.source.with_related():
        if path in (folder := one.folder.resolve()).parents and folder != path / manifest.BUNDLED:
            raise OutputError(f"{one.name} is inside {path}, and would be deleted with it. Name another folder.")
    if dry_run:
        return report

    with staging.writing(path), staging.staged(path) as stage:
        _check_output(path, overwrite)  # Check again, because the folder may have changed during a long download.
        if report.weight_bytes > (free := shutil.disk_usage(stage).free):
            raise OutputError(
                f"{path} needs {report.weight_bytes / 1e9:.2f} GB, but {free / 1e9:.2f} GB is free there."
            )
        with progress_bar(report.weight_bytes, "B", progress, unit_scale=True, desc="Converting") as bar:
            # The bundled draft goes first, so that the top-level manifest is the last file written.
            for prefix, (_, contents) in reversed(parts.items()):
                contents.write(stage / prefix, bar.update, "auto" if prefix else default)
        differences = [verification.verify(stage / prefix, *part) for prefix, part in parts.items() if verify]
    return dataclasses.replace(report, written=True, verified=max(differences, default=None))


def _check_output(out: Path, overwrite: bool) -> None:
    if os.path.ismount(out) or (os.path.isdir(out) and os.path.samefile(out, os.curdir)):
        raise OutputError(f"{out} is a mount point or the working folder, and cannot be replaced. Name one inside it.")
    if not os.path.isdir(out) or not os.access(out, os.R_OK) or not any(out.iterdir()):
        return
    if (out / trained_head.STATE_FOLDER).exists():
        raise OutputError(f"{out} holds a training run, so not even --overwrite replaces it. Name a new folder.")
    if not (out / manifest.FILENAME).exists():
        raise OutputError(
            f"{out} exists and is not a converted folder, so not even --overwrite replaces it. Name a new folder, or "
            "remove this one."
        )
    if not overwrite:
        raise OutputError(f"{out} exists. Name a new folder, or replace this one with --overwrite.")


def _plan_head(target: Checkpoint, choice: str | Source | None) -> Plan | None:
    """Returns the plan of the target's MTP head, or None if there is no usable head.

    A valid head is always kept. A broken one is an error only if the chosen draft would use it.
    """
    target.tensors  # noqa: B018 - Read them outside the try, so that their errors are not swallowed.
    try:
        if head := target.plan_head(SHAPES_ONLY):
            weights.locate(head, target.tensors)
    except CheckpointError:
        if choice in ("auto", "mtp"):
            raise
        return None
    if head is None and choice == "mtp":
        raise missing_head(target)
    return head


def _describe(draft: Checkpoint | DraftCheckpoint) -> str:
    kind = draft.kind if isinstance(draft, DraftCheckpoint) else f"{draft.config.model_type} model"
    return f"the {kind} {draft.source.name}, bundled"


def _report(out: Path, target: Checkpoint, drafter: str, parts: dict[str, Contents]) -> Report:
    headers = [header for contents in parts.values() for header in contents.headers.values()]
    return Report(
        out=out,
        written=False,
        family=target.portable_fields.get("model_type", "nemo_speechlm"),
        drafter=drafter,
        tensors=len(headers),
        parameters=sum(math.prod(header.shape) for header in headers),
        weight_bytes=sum(contents.weight_bytes for contents in parts.values()),
        skipped={prefix + name: why for prefix, contents in parts.items() for name, why in contents.skipped.items()},
    )
