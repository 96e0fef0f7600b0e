"""Renders results as HTML for notebooks.

Each mark has its own tag, so it still shows in viewers that strip styles. The colours are translucent to suit any
theme.
"""

import base64
import html
from collections.abc import Sequence

from jaxspec.outputs.marks import NAMES, Mark, Span
from jaxspec.outputs.terminal import escape_controls

STYLES: dict[Mark, tuple[str, str]] = {
    "draft": ("u", "rgba(0, 170, 110, 0.22)"),
    "correction": ("b", "rgba(240, 100, 0, 0.3)"),
    "bonus": ("i", "rgba(60, 130, 255, 0.3)"),
    "plain": ("span", "transparent"),
    "forced": ("small", "rgba(128, 128, 128, 0.3)"),
}
BLOCK_STYLE = "white-space: pre-wrap; word-break: normal; font-family: monospace; line-height: 1.6"


def completion(spans: Sequence[Span], token_ids: Sequence[int], logprobs: Sequence[float] | None, summary: str) -> str:
    """Returns the HTML for a completion. If the output has no text, its token ids are shown."""
    has_text, tokens = any(span.text for span in spans), []
    for index, ((text, mark), token) in enumerate(zip(spans, token_ids, strict=True)):
        tooltip = f"{NAMES[mark]}, id {token}" + (f", logprob {logprobs[index]:.3f}" if logprobs else "")
        tokens.append(_token(text if has_text else f"{token} ", mark, tooltip))
    marks = {span.mark for span in spans}
    legend = " ".join(_token(name, mark, name) for mark, name in NAMES.items() if mark != "forced" or mark in marks)
    return _block("".join(tokens)) + f"<p><small>{legend} | {_escape(summary)}</small></p>"


def report(text: str, png: bytes | None) -> str:
    picture = f'<img alt="A plot of these figures" src="data:image/png;base64,{base64.b64encode(png or b"").decode()}">'
    return _block(_escape(text)) + (picture if png else "")


def _block(content: str) -> str:
    return f'<pre style="{BLOCK_STYLE}">{content}</pre>'  # MathJax does not process text inside <pre>.


def _token(text: str, mark: Mark, tooltip: str) -> str:
    tag, colour = STYLES[mark]
    return f'<{tag} title="{tooltip}" style="background-color: {colour}">{_escape(text)}</{tag}>'


def _escape(text: str) -> str:
    return html.escape(escape_controls(text))
