"""Loads and compares tokenizers."""

import codecs
import copy
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxspec.convert.files.source import Source
from jaxspec.convert.files.upstream import transformers
from jaxspec.errors import CheckpointError

SETTINGS = "tokenizer_config.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
# These are glob patterns. The settings may name a versioned file, such as tokenizer.4.0.json.
FILES = (*VOCABULARY_FILES, "tokenizer.*.json", "merges.txt", SETTINGS, "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
# Without template files, the first of these with a "chat_template" field gives it. The last two are a processor's.
TEMPLATE_HOLDERS = (SETTINGS, "chat_template.json", "processor_config.json")


class Overrides(NamedTuple):
    """What a family adds when its tokenizer is loaded."""

    files: Mapping[str, bytes] = {}
    options: Mapping[str, Any] = {}  # These go to `AutoTokenizer.from_pretrained`.
    dropped_settings: tuple[str, ...] = ()  # These fields of tokenizer_config.json are left out.
    eos_tokens: tuple[str, ...] = ()  # These end an output, even if no config lists them.
    response_template: dict[str, Any] | None = None  # This parses messages, unless the tokenizer has its own.


def is_in(source: Source) -> bool:
    return any(map(source.has, VOCABULARY_FILES))


def read_files(sources: Sequence[Source]) -> dict[str, bytes]:
    """Returns the tokenizer's files, in a form that `AutoTokenizer` reads.

    A later source's files override an earlier one's. All chat templates come from the last source that has any.
    """
    owners = {name: source for source in sources for name in _matching(source, FILES)}
    if "tokenizer.json" in owners:  # It makes these redundant, and they may be unnoticed Git LFS pointers.
        owners = {name: source for name, source in owners.items() if name not in ("tokenizer.model", "tekken.json")}
    files = {name: _read(source, name) for name, source in owners.items()}
    for source in reversed(sources):
        if names := _matching(source, TEMPLATE_FILES):
            return files | {name: _read(source, name) for name in names}
        for holder in filter(source.has, TEMPLATE_HOLDERS):
            if template := source.read_json(holder).get("chat_template"):
                settings = owners[SETTINGS].read_json(SETTINGS) if SETTINGS in owners else {}
                return files | {SETTINGS: json.dumps(settings | {"chat_template": template}, indent=2).encode()}
    return files


def write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _matching(source: Source, patterns: Sequence[str]) -> list[str]:
    """A plain name is kept without a search, so that a broken link is reported when it is read."""
    names = (path.relative_to(source.folder).as_posix() for one in patterns for path in source.folder.glob(one))
    return sorted(filter(source.has, {*names, *patterns}))


def _read(source: Source, name: str) -> bytes:
    """Removes a byte-order mark, because transformers would refuse it or put it in every chat prompt."""
    return source.path(name).read_bytes().removeprefix(codecs.BOM_UTF8)


def load_tokenizer(sources: Sequence[Source], config: Any, overrides: Overrides) -> Any:
    """Loads the tokenizer, or returns None if the checkpoint has no tokenizer files."""
    if not any(map(is_in, sources)):
        return None
    files, options, name = read_files(sources) | dict(overrides.files), dict(overrides.options), sources[-1].name
    if "tekken.json" in files and SETTINGS not in files:  # Mistral's own format does not say which tokens these are.
        options |= {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    try:
        if overrides.dropped_settings and SETTINGS in files:
            settings = json.loads(files[SETTINGS])
            kept = {key: value for key, value in settings.items() if key not in overrides.dropped_settings}
            files[SETTINGS] = json.dumps(kept).encode()
        with tempfile.TemporaryDirectory() as folder:
            write_files(files, Path(folder))
            tokenizer = transformers().AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False, **options
            )
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise CheckpointError(f"The tokenizer files of {name} cannot be read: {error}") from error
    tokenizer.name_or_path = name
    if overrides.response_template and not getattr(tokenizer, "response_template", None):
        tokenizer.response_template = copy.deepcopy(overrides.response_template)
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
