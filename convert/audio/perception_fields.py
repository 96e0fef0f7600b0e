"""Reads the blocks of a NeMo config.json that describe audio modules, and the front end that they share."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from jaxspec.audio.features import LogMelConfig
from jaxspec.audio.limits import RATE
from jaxspec.errors import CheckpointError
from jaxspec.utils.validation import is_integer

FILTERS, WINDOW = "perception.preprocessor.featurizer.fb", "perception.preprocessor.featurizer.window"
# What every tower's name table has.
RENAMES = {r"\.linear\.(?=weight$|bias$)": ".", r"^log_mel\.filters$": FILTERS, r"^log_mel\.window$": WINDOW}
IGNORED = (r"(?!perception\.).*", r".*\._extra_state")


class Block:
    """A block and its place in config.json. A field that is absent or null has the default that its reader gives."""

    def __init__(self, fields: Any, path: str = ""):
        if not isinstance(fields, Mapping):
            raise CheckpointError(f"config.json must have a block {path.rstrip('.')}, to describe the audio encoder.")
        self.fields, self.path = fields, path

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.fields.get(name) is None else self.fields[name]

    def block(self, name: str, default: dict | None = None) -> "Block":
        return Block(self.get(name, default), f"{self.path}{name}.")

    def integer(self, name: str, default: int | None = None, lowest: int = 1) -> int:
        if not is_integer(value := self.get(name, default)) or value < lowest:
            raise self.refusal(name, f"an integer from {lowest} up", value)
        return value

    def real(self, name: str, default: float | None = None, lowest: float = 0, highest: float = math.inf) -> float:
        value = self.get(name, default)
        if not isinstance(value, int | float) or not math.isfinite(value) or not lowest <= value <= highest:
            raise self.refusal(name, f"a number from {lowest:g} to {highest:g}", value)
        return float(value)

    def require(self, name: str, *supported: Any, default: Any = ...) -> None:
        """Refuses any other value. NeMo's default is the first, unless it is given."""
        if (value := self.fields.get(name, supported[0] if default is ... else default)) not in supported:
            raise self.refusal(name, " or ".join(map(repr, supported)), value)

    def kind(self, *supported: str) -> str:
        """The name of the block's class, or the first supported one if it names none. Nothing is imported."""
        if (name := str(self.get("_target_", supported[0])).rpartition(".")[2]) not in supported:
            raise self.refusal("_target_", " or ".join(supported), name)
        return name

    def heads(self, width: int, default: int) -> int:
        heads = self.integer("n_heads", default)
        if width % heads or width % 2:
            raise self.refusal("d_model", f"an even multiple of n_heads ({heads})", width)
        return heads

    def refusal(self, name: str, wanted: str, found: Any) -> CheckpointError:
        return CheckpointError(f"{self.path}{name} in config.json is {found!r}, but jaxspec supports only {wanted}.")


def read_log_mel(block: Block, stored: Collection[str]) -> LogMelConfig:
    """NeMo computes with the stored filters and window, so where they exist the fields that made them do not count."""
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
        preemphasis=block.real("preemph", 0 if "preemph" in block.fields else 0.97),  # Here null means none.
        stored=is_stored,
    )
