"""Loads and compares tokenizers."""

import codecs
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxspec.convert.files.source import Source
from jaxspec.convert.files.upstream import transformers
from jaxspec.errors import CheckpointError

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
FILES: tuple[str, ...] = (
    *VOCABULARY_FILES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json",
)  # fmt: skip


def is_in(source: Source) -> bool:
    return any(map(source.has, VOCABULARY_FILES))


def read_files(sources: Sequence[Source]) -> dict[str, bytes]:
    """Returns the contents of the tokenizer's files. A later source's files override an earlier one's.

    Byte-order marks are removed, because transformers would refuse them or put them in every chat prompt.
    """
    owners = {name: source for source in sources for name in FILES if source.has(name)}
    # tokenizer.json makes tokenizer.model redundant, and the latter may be an unnoticed Git LFS pointer.
    if "tokenizer.json" in owners:
        owners.pop("tokenizer.model", None)
    if (latest := owners.get("tokenizer_config.json")) not in (None, sources[0]) and _has_template_inline(latest):
        owners = {name: one for name, one in owners.items() if one is latest or not name.startswith("chat_template")}
    return {name: source.path(name).read_bytes().removeprefix(codecs.BOM_UTF8) for name, source in owners.items()}


def _has_template_inline(source: Any) -> bool:
    return bool(source.read_json("tokenizer_config.json").get("chat_template"))


def load_tokenizer(sources: Sequence[Source], config: Any) -> Any:
    """Loads the tokenizer, or returns None if the checkpoint has no tokenizer files."""
    if not any(map(is_in, sources)):
        return None
    files, name = read_files(sources), sources[-1].name
    try:
        with tempfile.TemporaryDirectory() as folder:
            for filename, content in files.items():
                (Path(folder) / filename).write_bytes(content)
            tokenizer = transformers().AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise CheckpointError(f"The tokenizer files of {name} cannot be read: {error}") from error
    tokenizer.name_or_path = name
    return tokenizer


def check_same_tokens(target: Any, draft: Any, target_name: str, draft_name: str) -> None:
    """Raises if the two tokenizers give an id different tokens.

    Added tokens may differ, because related models rename and append special tokens.
    """
    if target is None or draft is None:
        return
    ours, theirs = ({index: token for token, index in one.get_vocab().items()} for one in (target, draft))
    added = target.added_tokens_decoder.keys() & draft.added_tokens_decoder.keys()
    if different := [index for index in (ours.keys() & theirs.keys()) - added if ours[index] != theirs[index]]:
        index = min(different)
        raise CheckpointError(
            f"The draft {draft_name} uses another tokenizer: id {index} is {theirs[index]!r} in the draft, but "
            f'{ours[index]!r} in {target_name}. Choose a draft from the same family, or draft="ngram".'
        )
