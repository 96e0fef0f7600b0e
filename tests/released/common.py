import json
from pathlib import Path

FIXTURES = Path(__file__).parent.parent / "fixtures"
MODEL = FIXTURES / "converted-v1"  # A one-layer Llama with 270 tokens, a chat template and a bundled draft model.
# A fixed depth and unquantised weights make the drafts the same on every machine.
ENGINE_OPTIONS = {"depth": 3, "quantize": "none", "chunk_tokens": 16}


def read_json(path):
    return json.loads(path.read_text())


def missing_attributes(value, names):
    return [name for name in names.split() if not hasattr(value, name)]
