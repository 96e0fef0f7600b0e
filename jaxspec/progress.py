"""Progress bars, for people who are watching."""

import sys
from typing import Any

from tqdm import tqdm

QUIET_SECONDS = 2


def progress_bar(total: int, unit: str, show: bool | None, **style: Any) -> tqdm:
    """With `show=None` it appears in a terminal or a notebook, once the work has proved long."""
    is_watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    hidden = not is_watched if show is None else not show
    delay = 0 if show else QUIET_SECONDS
    return tqdm(total=total, unit=unit, disable=hidden, delay=delay, miniters=0, smoothing=0, **style)
