"""Reads how many bits the matrices of a loaded module have."""

from flax import nnx

from jaxspec.cpu_kernels.calls import GroupPanels
from jaxspec.layers.weights import Matrix
from jaxspec.numerics.groups import Grouped
from jaxspec.numerics.quantization import values_and_scales


def bits_by_path(module):
    matrices = ((path, node.get_value()) for path, node in nnx.iter_graph(module) if isinstance(node, Matrix))
    return {".".join(map(str, path)): _bits(value) for path, value in matrices}


def _bits(value):
    if isinstance(value, GroupPanels):
        groups, words = value.words.shape[-3:-1]
        return 32 * groups * (words - 1) // value.inputs
    return value.bits if isinstance(value, Grouped) else 8 * values_and_scales(value)[0].dtype.itemsize
