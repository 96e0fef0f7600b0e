"""Opens a source's tensors, in whichever format they are stored."""

import re
from collections.abc import Sequence

from jaxspec.convert.files import manifest, store, weight_files
from jaxspec.convert.files.quantised import floats, integers, mxfp4, parts, schemes
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import Tensors

ACTIVATION_SCALES = (
    r".*[._]((input|activation|input_global|output)_scale|input_zero_point)|.*\.[qkv]_(scale|zero_point)"
)


def read_tensors(source: Source, name: str | None = None, extra_files: Sequence[str] = ()) -> Tensors:
    """Downloads the weights if necessary, and reads their headers. An index need not list the `extra_files`."""
    converted = manifest.read(source)
    if converted:
        headers = store.read_headers(source, converted.tensors)
    else:
        headers = weight_files.read_headers(source, extra_files=extra_files)
    tensors = Tensors(name or source.name, headers, headers_only=source.headers_only)
    if converted:
        parts.join_headers(tensors, converted.quantised)
    if scheme := schemes.read_scheme(source):
        for stored in [stored for stored in headers if re.fullmatch(ACTIVATION_SCALES, stored)]:
            del headers[stored]
            tensors.dropped[stored] = "it serves quantised activations or a quantised KV cache, which are not used here"
        floats.replace_headers(tensors, scheme)
        integers.replace_headers(tensors, scheme)
        mxfp4.replace_headers(tensors, scheme)
    return tensors
