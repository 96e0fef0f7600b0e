"""Tests token marks in Python, terminals and notebooks, and also plots and status messages."""

import html.parser
import importlib.util
import re
import sys
import time

import pytest

import jaxspec
from jaxspec import cli
from jaxspec.utils import progress
from tests.support import tiny

UNSAFE_TEXT = '<script>"&é\x1b!'  # This text needs escaping. No byte repeats, as `tiny.chain` requires.


@pytest.fixture(scope="module")
def unsafe_model(tmp_path_factory):
    """Returns the folder of a model that answers "?" with `UNSAFE_TEXT`."""
    return tiny.save(
        tiny.chain([*tiny.tokenizer().encode("?" + UNSAFE_TEXT), tiny.EOS]), tmp_path_factory.mktemp("chain")
    )


@pytest.mark.parametrize(
    ("right_for", "initials"), [(None, "p ddddb ddddb"), (2, "p ddc ddc ddc d"), (0, "p c c c c c c c c c c")]
)
def test_each_token_is_marked_by_how_it_was_produced(target, engine, right_for, initials):
    prompt = tiny.prompt(9)
    plain = engine().generate(prompt, max_tokens=20)
    out = tiny.scripted(target, [prompt + plain.token_ids], right_for).generate(prompt, max_tokens=20)
    assert "".join(span.mark[0] for span in out.spans[:11]) == initials.replace(" ", "")
    assert {span.mark for span in plain.spans} == {"plain"}
    assert "".join(span.text for span in out.spans) == out.text


@pytest.mark.parametrize(("stop", "text"), [(None, UNSAFE_TEXT), ("ipt", "<scr"), ("never", UNSAFE_TEXT)])
def test_spans_join_to_the_text_in_a_stream_too(unsafe_model, stop, text):
    pieces = [*jaxspec.Engine(unsafe_model, unsafe_model, **tiny.USUAL).stream("?", stop=stop)]
    out = pieces[-1].completion
    assert len(out.spans) == len(out.token_ids)
    assert [span.text for span in out.spans if span.text] == list(text)
    assert [span for piece in pieces for span in piece.spans] == [span for span in out.spans if span.text]
    assert all("".join(span.text for span in piece.spans) == piece.text for piece in pieces)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_notebook_escapes_the_text_and_shows_marks_and_logprobs(unsafe_model):
    out = jaxspec.generate(unsafe_model, "?", draft=unsafe_model, logprobs=0, **tiny.USUAL)
    page = Page(out._repr_html_())
    assert page.text.startswith(UNSAFE_TEXT.replace("\x1b", "\\x1b"))
    assert [tag for tag, _ in page.tags[:8]] == ["pre", "span", "u", "u", "u", "u", "i", "u"]
    assert "script" not in dict(page.tags)
    assert page.tags[2][1]["title"] == f"accepted draft, id {out.token_ids[1]}, logprob {out.logprobs[1]:.3f}"


@pytest.mark.parametrize(("variables", "draft_style"), [({}, "4;32"), ({"NO_COLOR": "1"}, "4"), ({"TERM": "dumb"}, "")])
def test_a_terminal_shows_the_marks(unsafe_model, capsys, monkeypatch, variables, draft_style):
    for name, value in ({"NO_COLOR": "", "TERM": "xterm"} | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    flags = ["--raw", "--draft", str(unsafe_model), "--depth", "4", "--chunk-tokens", "16"]
    assert cli.main(["generate", str(unsafe_model), "?", *flags]) == 0
    out, err = capsys.readouterr()
    assert out.startswith(f"<\x1b[{draft_style}ms\x1b[0m" if draft_style else "<script")
    assert re.sub(r"\x1b\[[\d;]+m", "", out) == UNSAFE_TEXT.replace("\x1b", "\\x1b") + "\n"
    assert "100% of first drafts accepted" in err
    assert ("correction" in err) == bool(draft_style)


def test_stats_are_plotted_only_if_matplotlib_is_installed(engine, monkeypatch):
    stats = engine("model").generate(tiny.prompt(9), max_tokens=60).stats
    acceptance, steps = ([bar.get_height() for bar in axes.patches] for axes in stats.plot().axes)
    assert acceptance == stats.acceptance
    assert sum(tokens * count for tokens, count in enumerate(steps, 1)) == 59
    assert "img" in dict(Page(stats._repr_html_()).tags)

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert (page := Page(stats._repr_html_())).text == str(stats)
    assert "img" not in dict(page.tags)
    with pytest.raises(jaxspec.JaxspecError, match=r"jaxspec\[plot\]"):
        stats.plot()


def test_loading_and_compiling_show_only_in_a_terminal_and_are_cleared(target, capsys, monkeypatch):
    def printed():
        capsys.readouterr()
        jaxspec.generate(target, [1], max_tokens=3, **tiny.USUAL)
        return capsys.readouterr().err

    assert printed() == ""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    cleared = re.findall(r"\[(\w+ \w+)\.\.\.\][^K]*\x1b8\x1b\[K", printed())
    assert cleared == ["Loading Decoder", "Compiling admit", "Compiling prefill", "Compiling decode"]


def test_a_download_bar_appears_only_after_a_delay(capsys):
    with progress.download_bars() as new_bar:
        (bar := new_bar(total=2, desc="Fetching")).set_description("Fetched")
        bar.update(2)
    assert capsys.readouterr().err == ""
    assert bar.disable  # tqdm sets this when a bar is closed.
    with progress.download_bars() as new_bar:
        (bar := new_bar(total=2, desc="Fetching")).start_t = time.time() - progress.QUIET_SECONDS
        bar.refresh()
    assert "Fetching" in capsys.readouterr().err
