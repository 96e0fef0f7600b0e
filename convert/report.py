"""Defines the report that a conversion returns."""

import collections
import dataclasses
import re
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Report:
    """Describes a conversion. It prints as a short summary.

    Attributes:
        out: The converted folder.
        written: False for a dry run.
        family: The `model_type` of the source.
        drafter: The drafter that an engine uses by default with this folder.
        tensors, parameters, weight_bytes: Counts of what is stored, a bundled draft included.
        skipped: For each tensor that is left out, the reason. A bundled draft's names begin with "draft/".
        verified: With `verify`, the largest difference from transformers' logits, relative to the largest logit.
    """

    out: Path
    written: bool
    family: str
    drafter: str
    tensors: int
    parameters: int
    weight_bytes: int
    skipped: dict[str, str]
    verified: float | None = None

    def __str__(self) -> str:
        size = f"{self.weight_bytes / 1e9:.2f} GB" if self.weight_bytes >= 1e8 else f"{self.weight_bytes / 1e6:.2f} MB"
        lines = [
            f"{'Wrote' if self.written else 'Would write'} {self.out}",
            f"Family:   {self.family}",
            f"Drafter:  {self.drafter}",
            f"Size:     {size}, {self.parameters:,} parameters in {self.tensors} tensors",
            f"Skipped:  {len(self.skipped) or 'no'} tensor{'s' * (len(self.skipped) != 1)}",
        ]
        groups = collections.defaultdict(list)  # Tensors whose names differ only in a layer index share a line.
        for name, reason in self.skipped.items():
            groups[re.sub(r"\.\d+\.", ".*.", name), reason].append(name)
        for (pattern, reason), names in groups.items():
            lines.append(f"  {names[0] if len(names) == 1 else f'{pattern} ({len(names)})'}: {reason}")
        if self.verified is not None:
            lines.append(f"Verified: logits within {self.verified:.1e} of transformers', relative to the largest")
        return "\n".join(lines)
