"""Prints each result and appends it to a file at once, so that a crash loses nothing that was already measured."""

import dataclasses
import json
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Figures = dict[str, Any]


class Skipped(Exception):
    """A case cannot run in this environment, for the reason given."""


@dataclasses.dataclass
class Report:
    part: str
    path: Path
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    worker: int = 0  # Where several processes share a part, they divide its cases round-robin.
    workers: int = 1
    has_failed: bool = False
    cases_seen: int = 0

    def run(self, case: str, measure: Callable[..., Figures], *args: Any, **options: Any) -> None:
        """Records the figures that `measure` returns, or why it failed. A failure does not stop later cases."""
        if not any(text in case for text in self.only or [case]) or any(text in case for text in self.skip):
            return
        self.cases_seen += 1
        if (self.cases_seen - 1) % self.workers != self.worker:
            return
        began = time.monotonic()
        try:
            status, figures = "ok", measure(*args, **options)
        except Skipped as reason:
            status, figures = "skipped", {"reason": str(reason)}
        except Exception as error:
            traceback.print_exc(limit=-6)
            status, figures, self.has_failed = "failed", {"reason": f"{type(error).__name__}: {error}"[:600]}, True
        self.write(case, status, figures | {"seconds": round(time.monotonic() - began)})

    def write(self, case: str, status: str, figures: Figures) -> None:
        with self.path.open("a") as file:
            print(json.dumps({"part": self.part, "case": case, "status": status} | figures, default=float), file=file)
        cells = (
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in figures.items()
        )
        print(f"{status:8}{case}: {', '.join(cells)}", flush=True)
