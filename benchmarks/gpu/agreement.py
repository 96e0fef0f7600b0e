"""Measures how often rounding changes a token when the depth or the batch changes.

Random weights give flat logits with many near ties, so a trained model should agree more often.
"""

import contextlib
import functools

from benchmarks.gpu.random_engine import RandomEngine, random_models
from benchmarks.gpu.report import Figures, Report
from benchmarks.gpu.setup import DEPTH, Setup
from jaxspec.decoding import step
from jaxspec.drafters.none import NoDrafter
from jaxspec.drafters.scripted import Scripted

PROMPT_TOKENS = 20


def measure(report: Report, setup: Setup) -> None:
    target = random_models(setup).target

    def decode(models: step.Models, depth: int, batch: int) -> tuple[list[list[int]], Figures]:
        """Returns each prompt joined with its output, and the compile figures. Every other request is sampled."""
        with contextlib.closing(RandomEngine(setup, models, depth, batch)) as engine:
            requests = []
            for index in range(setup.batch):
                requests.append(
                    engine.add(engine.prompt(PROMPT_TOKENS, index), setup.steps, temperature=index % 2 * 0.7)
                )
                if len(requests) % batch == 0:
                    engine.finish(requests)
            return [request.tokens for request in requests], engine.compile_figures()

    @functools.cache
    def plain() -> list[list[int]]:
        return decode(step.Models(target, NoDrafter()), 0, 1)[0]

    def compare(depth: int, batch: int) -> Figures:
        # The drafts are plain decoding's own tokens, so every position of the verification pass produces output.
        outputs, compile_figures = decode(
            step.Models(target, Scripted(plain()) if depth else NoDrafter()), depth, batch
        )
        matching = [_matching_tokens(ours, theirs) for ours, theirs in zip(outputs, plain(), strict=True)]
        differing = sum(count < setup.steps for count in matching)
        # Tokens after an output's first difference have a different context, and are not counted.
        share = sum(matching) / (sum(matching) + differing)
        return {
            "outputs": len(outputs),
            "outputs_equal": len(outputs) - differing,
            "tokens_equal": share,
        } | compile_figures

    for depth, batch in (0, 1), (DEPTH, 1), (0, setup.batch), (DEPTH, setup.batch):
        report.run(f"depth {depth} at batch {batch}, against plain decoding at batch 1", compare, depth, batch)


def _matching_tokens(ours: list[int], theirs: list[int]) -> int:
    differences = (index for index, (one, other) in enumerate(zip(ours, theirs, strict=True)) if one != other)
    return next(differences, len(ours)) - PROMPT_TOKENS
