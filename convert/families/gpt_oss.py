"""Maps the tensor names of gpt-oss. They are Llama's, but its stacks of experts are [experts, inputs, outputs]."""

import dataclasses
from collections.abc import Collection
from typing import Any

from jaxspec.convert.families import llama
from jaxspec.convert.names import WeightMapping


def names(config: Any, stored: Collection[str]) -> WeightMapping:
    return dataclasses.replace(llama.names(config, stored), transposed=r".*\.experts\.(gate_up|down)_proj")
