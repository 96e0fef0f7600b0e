"""Reads how many bits the matrices of a loaded module have, and saves what 4-bit weights stand for."""

import math
import re

import torch
import transformers
from flax import nnx

from jaxspec.cpu_kernels.calls import GroupPanels
from jaxspec.layers.weights import Matrix
from jaxspec.numerics.groups import Grouped, quantise_int4
from jaxspec.numerics.quantization import quantise, values_and_scales
from tests.support import tiny


def int4_copy(folder, destination, kernels):
    """Returns a float32 checkpoint of the weights that `quantize="int4"` gives with these kernels.

    It goes by Llama's tensor names, so it is independent of the metadata that the layers declare.
    """
    last_layer = transformers.AutoConfig.from_pretrained(folder).get_text_config().num_hidden_layers - 1

    def round_matrices(tensors):
        for name, tensor in tensors.items():
            if re.search(rf"(embed_tokens|lm_head|gate)\.weight|layers\.{last_layer}\.mlp\.", name):
                values, scales = quantise(tensor.numpy())
                tensors[name] = torch.from_numpy(values * scales[..., None])
            elif tensor.ndim == 2 or ".experts." in name:
                size = math.gcd(tensor.shape[-1], 32 if re.search(r"\.[qkv]_proj", name) else 64)
                tensors[name] = torch.from_numpy(quantise_int4(tensor.numpy(), size, kernels.search_groups).widen())

    tiny.edit_tensors(copy := tiny.clone(folder, destination), round_matrices)
    return copy


def bits_by_path(module):
    matrices = ((path, node.get_value()) for path, node in nnx.iter_graph(module) if isinstance(node, Matrix))
    return {".".join(map(str, path)): _bits(value) for path, value in matrices}


def _bits(value):
    if isinstance(value, GroupPanels):
        groups, words = value.words.shape[-3:-1]
        return 32 * groups * (words - 1) // value.inputs
    return value.bits if isinstance(value, Grouped) else 8 * values_and_scales(value)[0].dtype.itemsize
