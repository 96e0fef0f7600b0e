"""Speculative decoding in JAX. Speculation changes the speed and nothing else."""

from jaxspec.completion import Completion
from jaxspec.drafters.base import Drafter, Proposal
from jaxspec.engine import Engine, generate
from jaxspec.errors import JaxspecError
from jaxspec.params import SamplingParams

__all__ = ["Completion", "Drafter", "Engine", "JaxspecError", "Proposal", "SamplingParams", "generate"]
