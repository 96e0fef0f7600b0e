"""Helpers for the tests that write, convert and load checkpoints."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import torch

import jaxspec
from jaxspec.decoding import programs
from tests.support import tiny

FIXTURE = Path(__file__).parents[1] / "fixtures" / "converted-v1"
UP = "model.layers.1.mlp.up_proj.weight"


def stored(engine):
    """Returns what determines an engine's results: the structure of its modules, their weights, and its defaults."""
    structure, weights = programs.flatten(engine.core.runner.models)
    weights = [(weight.dtype, weight.shape, np.asarray(weight).tobytes()) for weight in weights]
    return structure, weights, engine.loaded.defaults, engine.loaded.placeholder, engine.depth


def assert_same_engine(source, out, draft="auto", **options):
    assert stored(jaxspec.Engine(out)) == stored(jaxspec.Engine(source, draft, **options))


def fake_hub(monkeypatch, download):
    """Sends each request of the hub client to `download`, which stands for `snapshot_download`."""

    def download_file(name, filename, **options):
        return Path(download(name, allow_patterns=[filename], **options)) / filename

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)


def save_as_bin(folder, shards):
    tensors = {}
    tiny.edit_tensors(folder, tensors.update)
    (folder / "model.safetensors").unlink()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    files = {name: f"part-{i % shards}.bin" if shards > 1 else "pytorch_model.bin" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: tensors[name] for name in tensors if files[name] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=file != "part-0.bin")
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
