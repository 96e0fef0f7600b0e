"""The manual's examples run, with tiny models in place of those that they name, and its links lead somewhere."""

import re
import shlex
from pathlib import Path
from unittest import mock

import jax
import pytest
import soundfile

import jaxspec
from jaxspec import cli
from jaxspec.convert.families.registry import FAMILIES
from tests.oracles import perception
from tests.support import tiny

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ARCEE = "arcee-ai/AFM-4.5B"
SMALLER = {r"--minutes \d+": "--steps 2 --depth 1", r"--prompts \S+": r"\g<0> --depth 1"}


def examples(page):
    """Blocks of Python, and each command of ours."""
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M):
        if language == "python":
            yield language, code
        elif language == "sh":
            yield from ((language, line) for line in code.splitlines() if line.startswith("jaxspec "))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its context holds the examples' prompts, at a token for each byte."""
    built = tiny.model(vocab_size=272, max_position_embeddings=256, eos_token_id=tiny.EOS)
    built.generation_config.max_new_tokens = 8
    folder = tiny.save(built, tmp_path_factory.mktemp("model"))
    # The template reads the examples' variables, so that they get no warning, but has no room to write them out.
    (folder / "chat_template.jinja").write_text("{% if tools or enable_thinking %}{% endif %}" + tiny.TEMPLATE)
    return folder


@pytest.fixture
def _restored_families():
    with mock.patch.dict(FAMILIES):
        yield


@pytest.mark.usefixtures("_restored_families")
@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_the_examples_run(page, model, pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax.distributed, "initialize", lambda: None)  # Several hosts have tests of their own.
    Path("prompts.jsonl").write_text('{"prompt": "Why?"}\n')
    soundfile.write("talk.wav", samples := perception.speech(0.5), 16000)
    names = {"jaxspec": jaxspec, "model": model, "prompts": ["a", "b"], "samples": samples}
    for language, code in examples(page):
        code = re.sub(r"(HuggingFaceTB|Qwen)/[\w.-]+|\b(MODEL|DRAFT)\b", str(model), code)
        if "path/to/export" in code:
            code = code.replace("path/to/export", str(pair("speech").target))
        if ARCEE in code:
            code = code.replace(ARCEE, str(tiny.save(tiny.model("arcee"), tmp_path / "arcee")))
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for large, small in SMALLER.items():
            code = re.sub(large, small, code)
        assert cli.main(shlex.split(code, comments=True)[1:]) == 0, code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], link
