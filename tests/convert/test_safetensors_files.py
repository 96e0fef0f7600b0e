"""Checks that the tensors of a safetensors file read back as PyTorch wrote them."""

import pytest
import torch
from safetensors.torch import save_file

from jaxspec.convert.files.safetensors_files import read_headers
from jaxspec.convert.files.source import Source
from jaxspec.errors import CheckpointError
from tests.support import tiny

DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += ["float16", "float32", "float64", "bfloat16", "bool", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]


def saved(folder, dtypes):
    tensors = {name: torch.tensor([[1.0, 2.0, 4.0]]).to(getattr(torch, name)) for name in dtypes}
    save_file(tensors, folder / "model.safetensors")
    return read_headers(Source(folder, None, "model"), "model.safetensors")


def test_each_readable_dtype_reads_back(target, tmp_path):
    headers = saved(tiny.clone(target, tmp_path), DTYPES)
    for name in DTYPES:
        array = headers[name].read()
        assert (array.dtype.name, array.tolist()) == (name, [[1, 1, 1] if name == "bool" else [1, 2, 4]])


def test_another_dtype_is_refused_when_it_is_read(target, tmp_path):
    header = saved(tiny.clone(target, tmp_path), ["complex64"])["complex64"]
    with pytest.raises(CheckpointError, match=r"complex64 of model.safetensors is stored as C64, which jaxspec cannot"):
        header.read()
