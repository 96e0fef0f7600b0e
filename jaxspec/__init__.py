"""Speculative decoding in JAX. Speculation changes the speed and nothing else."""

from jaxspec.bench.api import benchmark
from jaxspec.bench.diagnosis.api import check
from jaxspec.convert.conversion import convert_checkpoint
from jaxspec.drafters.base import Drafter, Proposal
from jaxspec.engine.engine import Engine, generate
from jaxspec.errors import JaxspecError
from jaxspec.outputs.completion import Completion
from jaxspec.sampling_params import SamplingParams
from jaxspec.train.api import train_head

__all__ = [
    "Completion",
    "Drafter",
    "Engine",
    "JaxspecError",
    "Proposal",
    "SamplingParams",
    "benchmark",
    "check",
    "convert_checkpoint",
    "generate",
    "train_head",
]
