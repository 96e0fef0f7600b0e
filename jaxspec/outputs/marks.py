"""How each token of an output came about."""

from typing import Literal, NamedTuple

Mark = Literal["draft", "correction", "bonus", "plain"]
NAMES: dict[Mark, str] = {"draft": "accepted draft", "correction": "correction", "bonus": "bonus", "plain": "no draft"}


class Span(NamedTuple):
    """A token's share of the text. A character of several tokens belongs to the last of them."""

    text: str
    mark: Mark


def mark_of(index: int, drafted: int, accepted: int) -> Mark:
    """Of a pass's token at `index`."""
    if index < accepted:
        return "draft"
    if not drafted:
        return "plain"
    return "correction" if accepted < drafted else "bonus"
