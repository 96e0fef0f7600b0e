"""Reads the blocks of a NeMo config.json that describe audio modules, including the shared log-mel front end."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from jaxspec.audio.features import LogMelConfig
from jaxspec.audio.limits import RATE
from jaxspec.errors import CheckpointError
from jaxspec.utils.validation import is_integer

FILTERS, WINDOW = "perception.preprocessor.featurizer.fb", "perception.preprocessor.featurizer.window"
# Every audio tower's weight mapping includes these renames and ignored tensors.
RENAMES = {r"\.linear\.(?=weight$|bias$)": ".", r"^log_mel\.filters$": FILTERS, r"^log_mel\.window$": WINDOW}
IGNORED = (r"(?!perception\.).*", r".*\._extra_state")


class ConfigBlock:
    """Reads a nested block of config.json, found at `path`. An absent or null field takes the caller's default."""

    def __init__(self, fields: Any, path: str = ""):
        if not isinstance(fields, Mapping):
            raise CheckpointError(f"config.json must have a block {path.rstrip('.')}, to describe the audio encoder.")
        self.fields, self.path = fields, path

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.fields.get(name) is None else self.fields[name]

    def block(self, name: str, default: dict | None = None) -> "ConfigBlock":
        return ConfigBlock(self.get(name, default), f"{self.path}{name}.")

    def integer(self, name: str, default: int | None = None, lowest: int = 1) -> int:
        if not is_integer(value := self.get(name, default)) or value < lowest:
            raise self.unsupported(name, f"an integer from {lowest} up", value)
        return value

    def real(self, name: str, default: float | None = None, lowest: float = 0, highest: float = math.inf) -> float:
        value = self.get(name, default)
        if not isinstance(value, int | float) or not math.isfinite(value) or not lowest <= value <= highest:
            raise self.unsupported(name, f"a number from {lowest:g} to {highest:g}", value)
        return float(value)

    def require(self, name: str, *supported: Any, default: Any = ...) -> None:
        """Raises unless the field has a supported value. An absent field means `default`, or else the first value."""
        if (value := self.fields.get(name, supported[0] if default is ... else default)) not in supported:
            raise self.unsupported(name, " or ".join(map(repr, supported)), value)

    def kind(self, *supported: str) -> str:
        """Returns the class name in `_target_`, or the first supported name if there is none. Nothing is imported."""
        if (name := str(self.get("_target_", supported[0])).rpartition(".")[2]) not in supported:
            raise self.unsupported("_target_", " or ".join(supported), name)
        return name

    def heads(self, width: int, default: int) -> int:
        heads = self.integer("n_heads", default)
        if width % heads or width % 2:
            raise self.unsupported("d_model", f"an even multiple of n_heads ({heads})", width)
        return heads

    def unsupported(self, name: str, wanted: str, found: Any) -> CheckpointError:
        return CheckpointError(f"{self.path}{name} in config.json is {found!r}, but jaxspec supports only {wanted}.")


def read_log_mel(block: ConfigBlock, stored: Collection[str]) -> LogMelConfig:
    """Reads the config of the log-mel front end.

    NeMo uses the stored filters and window if there are any. The fields that would generate them are then ignored.
    """
    block.kind("AudioToMelSpectrogramPreprocessor")
    fixed = {"sample_rate": RATE, "log": True, "log_zero_guard_type": "add", "log_zero_guard_value": 2**-24}
    for name, value in (fixed | {"frame_splicing": 1, "exact_pad": False, "mag_power": 2, "pad_value": 0}).items():
        block.require(name, value)
    is_stored = FILTERS in stored or WINDOW in stored
    if not is_stored:
        block.require("highfreq", None, RATE // 2)
        for name, value in {"window": "hann", "lowfreq": 0, "mel_norm": "slaney"}.items():
            block.require(name, value)
    window = block.integer("n_window_size", int(block.real("window_size", 0.02, 1 / RATE) * RATE))
    return LogMelConfig(
        bins=block.integer("features", 64),
        fft=block.integer("n_fft", 1 << (window - 1).bit_length(), lowest=window),
        window=window,
        hop=block.integer("n_window_stride", int(block.real("window_stride", 0.01, 1 / RATE) * RATE)),
        # A null `preemph` turns pre-emphasis off, whereas an absent one takes the default.
        preemphasis=block.real("preemph", 0 if "preemph" in block.fields else 0.97),
        stored=is_stored,
    )
