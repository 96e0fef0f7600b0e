"""Works out what one converted folder will hold, from the tensor headers of its source."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxspec.convert import matrices, weights
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.checkpoints.drafts import DraftCheckpoint
from jaxspec.convert.files import generation, store, tokenizer
from jaxspec.convert.files.manifest import Manifest
from jaxspec.convert.files.quantised import mxfp4, parts
from jaxspec.convert.files.tensors import TYPE_NAMES, TYPES, Header, Quantised, Tensors
from jaxspec.convert.names import Plan
from jaxspec.layers.weights import TokenIds
from jaxspec.numerics.groups import Grouped
from jaxspec.numerics.quantization import TARGET_BITS
from jaxspec.ops.kernels import choose_kernels

# For each tensor that the weight mappings ignore, the first pattern that matches its name gives the reason.
SKIP_REASONS = {
    r".*\.inv_freq": "RoPE frequencies, which the config determines",
    r".*\._extra_state": "the internal state of a training kernel",
    r".*\.num_batches_tracked": "a training counter",
    r".*\b(visual|vision_tower|embed_vision|\w+_projector)\..*": "the vision encoder; images are not supported",
    r".*\b(audio_tower|embed_audio)\..*": "an audio encoder that is not supported",
    r"(.*\.)?(mtp|mtp_layers)\..*": "an MTP head that is turned off or cannot be used",
    r".*(lm_head|embed_tokens|shared_head\.head)\.weight": "a copy of the tied embedding, or one that is never read",
    r".*\.(k_proj|v_proj|k_norm)\.\w+": "unused, because its layer shares an earlier layer's keys and values",
    r"model\.layers\.\d+\..*": "an MTP head that is turned off or cannot be used",
    r"(model\.)?t2d": "the inverse of d2t, which is not needed",
    r"verifier_.*": "the target's own weights, kept for training",
    r"ctc_timestamp\..*": "the word-timing head, which is not supported",
    r".*": "it does not affect the output",
}


@dataclasses.dataclass(frozen=True)
class Contents:
    origin: str
    files: dict[str, bytes]  # These are the small files, such as the config and the tokenizer's.
    headers: dict[str, Header]  # Each header has the dtype in which its tensor will be written.
    skipped: dict[str, str]  # This maps each skipped tensor to the reason.
    quantize: str | None = None
    fingerprint: Callable[[], str | None] = lambda: None  # This reads weights, so a dry run does not call it.

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint | DraftCheckpoint,
        plans: Sequence[Plan],
        dtype: np.dtype | None,
        quantize: str | None = None,
    ) -> "Contents":
        """`quantize` rounds the matrices of the first plan. The other plans are for a drafter or an audio tower."""
        tensors = checkpoint.tensors
        headers: dict[str, Header] = {}
        for plan in plans:
            for located in weights.locate(plan, tensors):
                written = {name: _as_written(tensors, name, located, dtype) for name in located.sources}
                if quantize and plan is plans[0] and weights.is_stored_by_rows(located, plan):
                    written = _rounded(tensors, located, dtype, TARGET_BITS[quantize]) or written
                headers = written | headers
        unused = sorted(tensors.headers.keys() - headers.keys())
        skipped = {name: _skip_reason(name, plans[0]) for name in unused}
        # MXFP4 stays declared in the config, so a release that cannot read it refuses the folder by that name.
        declared = mxfp4.CONFIG_FIELDS if any(header.is_mxfp4 for header in headers.values()) else {}
        files = {"config.json": as_json(config_to_write(checkpoint.portable_fields, dtype) | declared)}
        if isinstance(checkpoint, Checkpoint):
            checkpoint.generation_defaults  # noqa: B018 - Fail now if they or the tokenizer cannot be read.
            files |= tokenizer.read_files(checkpoint.tokenizer_sources)
            if checkpoint.generation_fields is not None:
                files[generation.FILENAME] = as_json(checkpoint.generation_fields)
        in_file_order = {name: headers[name] for name in tensors.headers if name in headers}
        contents = cls(checkpoint.source.origin, files, in_file_order, tensors.dropped | skipped)
        if quantize and isinstance(checkpoint, Checkpoint):
            return dataclasses.replace(contents, quantize=quantize, fingerprint=lambda: checkpoint.fingerprint)
        return contents

    @property
    def weight_bytes(self) -> int:
        stored = parts.split_headers(self.headers).values()
        return sum(math.prod(header.shape) * TYPES[header.dtype].itemsize for header in stored)

    def write(self, folder: Path, on_written: Callable[[int], Any], default_draft: str = "auto") -> None:
        folder.mkdir(exist_ok=True)
        listing = store.write(folder, parts.split_headers(self.headers), on_written)
        tokenizer.write_files(self.files, folder)
        quantised = {name: (one.integer_bits, one.dtype) for name, one in self.headers.items() if one.integer_bits}
        Manifest(self.origin, listing, default_draft, quantised, self.quantize, self.fingerprint()).write(folder)


def config_to_write(fields: dict[str, Any], dtype: np.dtype | None) -> dict[str, Any]:
    """Returns a config's fields without the source's path, and with the new dtype if there is one."""
    kept = _without(fields, {"_name_or_path", *(["torch_dtype", "dtype"] if dtype else [])})
    return kept | ({"dtype": dtype.name} if dtype else {})


def as_json(fields: dict[str, Any]) -> bytes:
    return (json.dumps(fields, indent=2) + "\n").encode()


def _skip_reason(name: str, plan: Plan) -> str:
    if not plan.names.ignores(name):  # `locate` accepts only one other kind of unused tensor.
        return "a bias of zeros"
    return next(reason for pattern, reason in SKIP_REASONS.items() if re.fullmatch(pattern, name))


def _without(fields: dict[str, Any], names: set[str]) -> dict[str, Any]:
    kept = {name: value for name, value in fields.items() if name not in names}
    return {name: _without(value, names) if isinstance(value, dict) else value for name, value in kept.items()}


def _as_written(tensors: Tensors, name: str, located: weights.LocatedWeight, dtype: np.dtype | None) -> Header:
    """Returns the header to write. The tensor is rounded as loading with `dtype` rounds it, so both agree."""
    header = tensors.headers[name]
    if isinstance(located.variable, TokenIds):
        tensors.integer_dtype(name)
        return header
    stored, wanted = tensors.dtype(name), weights.requested_dtype(located.variable, dtype)
    written = header._replace(dtype=TYPE_NAMES[(wanted or stored).name])
    return written if header.quantised else written._replace(read=functools.partial(tensors.read, name, wanted))


def _rounded(tensors: Tensors, located: weights.LocatedWeight, dtype: np.dtype | None, bits: int) -> dict[str, Header]:
    """Returns the headers of a matrix's tensors as `quantize` rounds them, or none if they are narrow enough already.

    Each row is rounded alone, so the result is that of rounding the fused matrix.
    """
    rounding = located.rounding(bits)
    if matrices.can_keep([tensors.headers[name] for name in located.sources], rounding):
        return {}
    kernels = choose_kernels("auto", jax.local_devices(backend="cpu")[0])

    def read(name: str) -> Grouped:
        rounded = matrices.round_matrix(tensors.read(name, dtype), rounding, kernels)
        return rounded if isinstance(rounded, Grouped) else Grouped.of_int8(*rounded)

    return {
        name: Header.of_quantised(Quantised(functools.partial(read, name), *rounding), written.shape, written.dtype)
        for name in located.sources
        for written in [_as_written(tensors, name, located, dtype)]
    }
