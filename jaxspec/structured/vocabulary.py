"""Describes a transformers tokenizer to llguidance."""

import json

from llguidance import LLTokenizer, TokenizerWrapper

from jaxspec.errors import OptionError
from jaxspec.inputs.text import Tokenizer


class _TextOnly:
    """A tokenizer whose encoder never gives an added token.

    llguidance encodes the text that a grammar forces, and allows only those tokens. Its own encoder would turn the text
    "<think>" into the added token, which the grammar then rejects, since its text matches no special token.
    """

    bos_token_id = None

    def __init__(self, whole: LLTokenizer, encoder: LLTokenizer):
        self.eos_token_id, self._encoder = whole.eos_token, encoder
        self.tokens = [whole.decode_bytes([token]) for token in range(whole.vocab_size)]
        self.special_token_ids = [*filter(whole.is_special_token, range(whole.vocab_size))]

    def __call__(self, text: bytes) -> list[int]:
        return self._encoder.tokenize_bytes(text)


def describe(tokenizer: Tokenizer, vocab_size: int, eos_token_ids: tuple[int, ...]) -> LLTokenizer:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise OptionError("structured_outputs needs a model with a tokenizer.json.")
    fields = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    try:
        whole = LLTokenizer(json.dumps(fields), max(vocab_size, len(tokenizer)), [*eos_token_ids])
        encoder = LLTokenizer(json.dumps(fields | {"added_tokens": []}), eos_token=0, slices=[])
        return LLTokenizer(TokenizerWrapper(_TextOnly(whole, encoder)), eos_token=[*eos_token_ids])
    except ValueError as error:
        raise OptionError(f"structured_outputs cannot be used with this model's tokenizer: {error}") from None
