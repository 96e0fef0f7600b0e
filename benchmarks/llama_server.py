"""Runs llama.cpp's server on the loopback interface, for comparisons with jaxspec."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxspec.cpu_kernels.library import thread_count

# These put the weights in huge pages, as jaxspec does. A mapped file has small pages, with which llama.cpp decodes
# about 20% more slowly.
UNMAPPED, HUGE_PAGES = ("--load-mode", "none"), {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


@contextlib.contextmanager
def serve(server: Path, gguf: Path, *options: object) -> Iterator[Callable[..., dict[str, Any]]]:
    """Yields a function that completes token ids greedily and returns the server's timings."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    parts = server, "-m", gguf, "--host", "127.0.0.1", "--port", port, "-t", thread_count(), *UNMAPPED, *options
    command = [str(part) for part in parts]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(prompt: list[int], tokens: int, **fields: Any) -> dict[str, Any]:
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "cache_prompt": False, **fields}
        with direct.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as response:
            return json.load(response)["timings"]

    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet, env=os.environ | HUGE_PAGES) as process:
        try:
            while True:
                if process.poll() is not None:
                    raise SystemExit(f"This did not start: {' '.join(command)}")
                with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.25)
            yield complete
        finally:
            process.terminate()
