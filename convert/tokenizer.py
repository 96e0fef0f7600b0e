"""Loads and compares tokenizers."""

import codecs
import tempfile
from pathlib import Path
from typing import Any

from jaxspec.convert.source import SMALL_FILES, Source
from jaxspec.convert.upstream import transformers
from jaxspec.errors import CheckpointError

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def load_tokenizer(source: Source, config: Any) -> Any:
    """None for a checkpoint with no tokenizer files."""
    if not any(map(source.has, VOCABULARY_FILES)):
        return None
    try:
        # Read from a copy without byte-order marks, which transformers would refuse, or put in every chat prompt.
        with tempfile.TemporaryDirectory() as folder:
            for path in (path for pattern in SMALL_FILES for path in source.folder.glob(pattern) if path.is_file()):
                (Path(folder) / path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            tokenizer = transformers().AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise CheckpointError(f"The tokenizer files of {source.name} cannot be read: {error}") from error
    tokenizer.name_or_path = source.name
    return tokenizer


def check_same_tokens(target: Any, draft: Any, target_name: str, draft_name: str) -> None:
    """Tokens added on top of the vocabulary may differ: relatives rename and append special tokens."""
    if target is None or draft is None:
        return
    ours, theirs = ({index: token for token, index in one.get_vocab().items()} for one in (target, draft))
    added = target.added_tokens_decoder.keys() & draft.added_tokens_decoder.keys()
    if different := [index for index in (ours.keys() & theirs.keys()) - added if ours[index] != theirs[index]]:
        index = min(different)
        raise CheckpointError(
            f"The draft {draft_name} has another tokenizer than {target_name}: id {index} is {theirs[index]!r} there "
            f'and {ours[index]!r} here. Choose a draft from the same family, or draft="ngram".'
        )
