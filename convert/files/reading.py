"""Opens a source's tensors, in whichever format they are stored."""

from jaxspec.convert.files import fp8, manifest, store, weight_files
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import Tensors


def read_tensors(source: Source, name: str | None = None) -> Tensors:
    """Downloads the weights if necessary, and reads their headers."""
    converted = manifest.read(source)
    headers = store.read_headers(source, converted.tensors) if converted else weight_files.read_headers(source)
    tensors = Tensors(name or source.name, headers, headers_only=source.headers_only)
    if block := fp8.block_size(source.config, source.name):
        fp8.dequantise(tensors, block, source.config)
    return tensors
