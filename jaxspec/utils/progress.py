"""Shows progress bars and temporary status messages in terminals and notebooks."""

import contextlib
import importlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from huggingface_hub.utils import tqdm as hub_tqdm
from tqdm import tqdm

logger = logging.getLogger("jaxspec")
QUIET_SECONDS = 2


def progress_bar(total: int, unit: str, show: bool | None, **style: Any) -> tqdm:
    """Returns a progress bar. With `show=None`, it appears only in a terminal or a notebook, after `QUIET_SECONDS`."""
    hidden = not (_in_terminal() or _in_notebook()) if show is None else not show
    delay = 0 if show else QUIET_SECONDS
    return tqdm(total=total, unit=unit, disable=hidden, delay=delay, miniters=0, smoothing=0, **style)


@contextlib.contextmanager
def download_bars() -> Iterator[type]:
    """Yields a progress bar class for hub downloads.

    Its bars appear only after `QUIET_SECONDS`, so cached files print nothing. They are all closed on exit, because
    huggingface_hub leaves some open.
    """
    with contextlib.ExitStack() as open_bars:

        class Bar(hub_tqdm):
            def __init__(self, *args: Any, **style: Any):
                super().__init__(*args, **style | {"delay": QUIET_SECONDS})
                open_bars.callback(self.close)

            def refresh(self, *args: Any, **options: Any) -> None:
                # tqdm's own `refresh` ignores the delay.
                if not self.disable and time.time() >= self.start_t + self.delay:
                    super().refresh(*args, **options)

        yield Bar


@contextlib.contextmanager
def status_message(activity: str) -> Iterator[None]:
    """Shows a status message while the block runs. The message is then erased, so it can appear in streamed output."""
    logger.info("%s", activity)
    with contextlib.ExitStack() as cleanup:
        if _in_notebook():
            display = importlib.import_module("IPython.display").display
            if handle := display({"text/plain": f"{activity}..."}, raw=True, display_id=True):
                cleanup.callback(handle.update, {"text/plain": ""}, raw=True)
        elif _in_terminal() and os.environ.get("TERM") != "dumb":
            # Save the cursor, write without wrapping, and restore the cursor. On exit, clear to the end of the line.
            print(f"\x1b7\x1b[?7l[{activity}...]\x1b[?7h\x1b8", end="", file=sys.stderr, flush=True)
            cleanup.callback(print, "\x1b[K", end="", file=sys.stderr, flush=True)
        yield


def _in_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _in_notebook() -> bool:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return hasattr(shell, "kernel")
