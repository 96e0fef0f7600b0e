"""The form of a family's name table."""

import dataclasses
import re
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class NameTable:
    """Leads from a parameter's dotted path to the checkpoint tensors that fill it."""

    # A pattern for the whole path, to the names of tensors that are joined along axis 0. The first match counts.
    sources: Mapping[str, tuple[str, ...]]
    embedding: str
    head: str
    derived: str  # A pattern for stored tensors that the config already determines.

    def tensors_for(self, path: str) -> list[str]:
        for pattern, templates in self.sources.items():
            if match := re.fullmatch(pattern, path):
                return [match.expand(template) for template in templates]
        raise LookupError(f"The name table has no entry for {path}.")
