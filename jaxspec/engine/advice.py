"""Warns about results that are correct but probably not what the user wants."""

import collections
import warnings
from collections.abc import Iterable, Sequence

from jaxspec.errors import JaxspecWarning
from jaxspec.outputs.completion import Completion
from jaxspec.scheduler.request import Request

LARGE_BATCH = 32
# A weak head still has a quarter of its first drafts accepted, so chance cannot explain so few among so many.
FEWEST_DRAFTS, LOWEST_ACCEPTANCE = 100, 0.05


class Advice:
    """Gives each piece of advice once."""

    def __init__(self, *, drafter_has_weights: bool):
        """Only a drafter with weights is judged by its acceptance. That of n-gram lookup depends on the text alone."""
        self._watches_seeds, self._watches_drafts = True, drafter_has_weights
        self._drafted = self._accepted = 0

    def check_seeds(self, requests: Iterable[Request], stacklevel: int) -> None:
        sampled = (one for one in requests if one.params.temperature)
        for (seed, _), count in collections.Counter((one.seed, one.sample_index) for one in sampled).most_common(1):
            if self._watches_seeds and count >= LARGE_BATCH:
                self._watches_seeds = False
                message = (
                    f"{count} prompts share seed={seed}, so they get the same noise and their samples are not "
                    "independent. For a repeatable run, use Engine(seed=...) instead, or give each prompt its own seed."
                )
                warnings.warn(message, JaxspecWarning, stacklevel=stacklevel + 1)

    def check_acceptance(self, completions: Sequence[Completion | None], stacklevel: int) -> None:
        for stats in (completion.stats for completion in completions if completion):
            self._drafted += sum(stats.drafted[:1])
            self._accepted += sum(stats.accepted[:1])
        is_useless = self._drafted >= FEWEST_DRAFTS and self._accepted < LOWEST_ACCEPTANCE * self._drafted
        if self._watches_drafts and is_useless:
            self._watches_drafts = False
            message = (
                f"The draft is almost never accepted ({self._accepted} of {self._drafted} steps), so it gains no "
                "speed. The output is still right. Run `jaxspec check` with this model and draft to find the cause."
            )
            warnings.warn(message, JaxspecWarning, stacklevel=stacklevel + 1)


def check_cache_limit(results: Iterable[tuple[Request, Completion | None]], cache_tokens: int, stacklevel: int) -> None:
    if any(request.is_limited_by_cache and out and out.finish_reason == "length" for request, out in results):
        message = f"An output ended early because it filled the cache. Raise cache_tokens ({cache_tokens})."
        warnings.warn(message, JaxspecWarning, stacklevel=stacklevel + 1)
