"""Maps the tensor names of Phi-3 and Phi-4, which store their fused projections as they run."""

import dataclasses
from collections.abc import Collection
from typing import Any

from jaxspec.convert.families import llama
from jaxspec.convert.names import WeightMapping


def names(config: Any, stored: Collection[str]) -> WeightMapping:
    return dataclasses.replace(llama.names(config, stored), verbatim=True)
