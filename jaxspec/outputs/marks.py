"""Marks each output token by how it was produced: as an accepted draft, a correction, a bonus and so on."""

from typing import Literal, NamedTuple

Mark = Literal["draft", "correction", "bonus", "plain", "forced"]
NAMES: dict[Mark, str] = {"draft": "accepted draft", "correction": "correction", "bonus": "bonus", "plain": "no draft"}
NAMES["forced"] = "forced by the grammar"


class Span(NamedTuple):
    """One token's part of the text. A character that spans several tokens belongs to the last of them."""

    text: str
    mark: Mark


def mark_of(index: int, drafted: int, accepted: int) -> Mark:
    """Returns the mark of a step's token at `index`, given how many drafts the step verified and accepted."""
    if index < accepted:
        return "draft"
    if not drafted:
        return "plain"
    return "correction" if accepted < drafted else "bonus"
