"""Reads what a compiled program sends between devices."""

import math
import re

COLLECTIVE = r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-[a-z]+)(?:-start)?\("


def exchanged_sizes(compiled):
    """The number of elements in each array that a collective gives."""
    shapes = re.findall(r"\w+\[([\d,]*)\]", " ".join(re.findall(COLLECTIVE, compiled.as_text())))
    return [math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes]
