"""Writes a head to its run's folder, in the converted format."""

from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from jaxspec.convert.contents import Contents, as_json
from jaxspec.convert.files import manifest, staging, store
from jaxspec.convert.files.tensors import Header
from jaxspec.drafters.mtp import MTP
from jaxspec.layers.weights import Matrix


def export(head: MTP, config: dict[str, Any], matrix_dtype: np.dtype, out: Path, stage: Path) -> None:
    """Writes the head to `stage`, and then moves its files to `out`.

    `out` has no manifest while the files are swapped, so it can never be loaded as a mix of two heads.
    """
    headers = {
        ".".join(map(str, path)): Header.of(
            np.asarray(weight[...], matrix_dtype if isinstance(weight, Matrix) else None)
        )
        for path, weight in nnx.iter_graph(head)
        if isinstance(weight, nnx.Variable)
    }
    staging.discard(stage)
    Contents(config["target"]["name"], {"config.json": as_json(config)}, headers, {}).write(stage, lambda size: None)
    staging.sync(stage)
    (out / manifest.FILENAME).unlink(missing_ok=True)
    staging.discard(out / store.FOLDER)
    for name in (store.FOLDER, "config.json", manifest.FILENAME):
        (stage / name).replace(out / name)
    stage.rmdir()
