"""Speculative decoding in JAX. Speculation changes the speed and nothing else."""

import sys

from jaxspec import kernels, nn
from jaxspec.bench.api import benchmark
from jaxspec.bench.diagnosis.api import check
from jaxspec.convert.conversion import convert_checkpoint
from jaxspec.convert.families.registry import register_family
from jaxspec.drafters.base import Drafter, Proposal
from jaxspec.engine.engine import Engine, generate
from jaxspec.errors import JaxspecError
from jaxspec.functional.forward import forward
from jaxspec.functional.rollout import Rollout, rollout
from jaxspec.loaded_models import LoadedModels, load, save
from jaxspec.outputs.completion import Completion
from jaxspec.outputs.score import Score
from jaxspec.sampling_params import SamplingParams
from jaxspec.train.api import train_head

__all__ = [
    "Completion",
    "Drafter",
    "Engine",
    "JaxspecError",
    "LoadedModels",
    "Proposal",
    "Rollout",
    "SamplingParams",
    "Score",
    "benchmark",
    "check",
    "convert_checkpoint",
    "forward",
    "generate",
    "kernels",
    "load",
    "nn",
    "register_family",
    "rollout",
    "save",
    "train_head",
]

# Results and options that were pickled with release 0.1.0 name the modules that held their classes in that release.
_MOVED = {
    "params": "sampling_params",
    "completion": "outputs.completion",
    "marks": "outputs.marks",
    "diagnosis": "bench.diagnosis",
    "diagnosis.result": "bench.diagnosis.result",
    "train.ledger": "train.progress",
}
sys.modules.update({f"jaxspec.{old}": sys.modules[f"jaxspec.{new}"] for old, new in _MOVED.items()})
