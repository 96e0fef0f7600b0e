"""Reads the MXFP4 experts of gpt-oss as `Grouped` weights. A converted folder stores them as they are published."""

import functools
from collections.abc import Callable

from jaxspec.convert.files.quantised.scales import take
from jaxspec.convert.files.quantised.schemes import MXFP4, Scheme
from jaxspec.convert.files.tensors import Header, Quantised, Tensors
from jaxspec.errors import CheckpointError
from jaxspec.numerics.groups import MXFP4_GROUP, Grouped

GROUP_BYTES = MXFP4_GROUP // 2
CONFIG_FIELDS = {"quantization_config": {"quant_method": MXFP4}}


def replace_headers(tensors: Tensors, scheme: Scheme) -> None:
    """Replaces NAME_blocks and NAME_scales with NAME, which has the shape of the float tensor of that name."""
    stacks = [name.removesuffix("_blocks") for name in tensors.headers if name.endswith("_blocks")]
    for name in stacks if scheme.method == MXFP4 else ():
        blocks = take(tensors, f"{name}_blocks", ["U8"], (None, None, None, GROUP_BYTES))
        scales = take(tensors, f"{name}_scales", ["U8"], blocks.shape[:-1])
        if name in tensors.headers:
            raise CheckpointError(f"{tensors.name} stores {name} twice, as MXFP4 blocks and as floats.")
        experts, outputs, groups = scales.shape
        quantised = Quantised(functools.partial(_read, blocks, scales), 4, MXFP4_GROUP, is_mxfp4=True)
        tensors.headers[name] = Header.of_quantised(quantised, (experts, groups * MXFP4_GROUP, outputs), scheme.dtype)


def published_headers(name: str, shape: tuple[int, ...], read: Callable[[], Grouped]) -> dict[str, Header]:
    """Undoes `replace_headers` for one stack [experts, inputs, outputs]."""
    groups = shape[0], shape[2], shape[1] // MXFP4_GROUP
    return {
        f"{name}_blocks": Header(lambda: read().codes.reshape(*groups, GROUP_BYTES), (*groups, GROUP_BYTES), "U8"),
        f"{name}_scales": Header(lambda: read().scales, groups, "U8"),
    }


def _read(blocks: Header, scales: Header) -> Grouped:
    return Grouped(blocks.read().reshape(*blocks.shape[:2], -1), scales.read(), zeros=None)
