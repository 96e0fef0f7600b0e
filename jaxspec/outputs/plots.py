"""Draws bar charts of results. This needs matplotlib, from the `plot` extra."""

import importlib.util
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxspec.errors import JaxspecError
from jaxspec.outputs import notebook


class Bars(NamedTuple):
    title: str
    x_label: str
    heights: Mapping[str, float]
    label_format: str = "%.2f"


def acceptance_bars(acceptance: Sequence[float]) -> Bars:
    return Bars("Acceptance", "Draft position", {str(index + 1): share for index, share in enumerate(acceptance)})


class Plottable:
    """A result that can be plotted. A notebook shows its `str`, and then its plot if matplotlib is installed."""

    def _panels(self) -> list[Bars]:
        raise NotImplementedError

    def plot(self) -> Any:
        """Returns the plot as a matplotlib `Figure`."""
        if not importlib.util.find_spec("matplotlib"):
            raise JaxspecError("Plotting needs matplotlib. Run pip install 'jaxspec[plot]'.")
        from matplotlib.figure import Figure  # pyplot would keep the figure alive and open a window.

        panels = self._panels()
        figure = Figure(figsize=(3.6 * len(panels), 2.8), layout="constrained", facecolor="white")
        for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            axes.bar_label(axes.bar([*panel.heights], [*panel.heights.values()]), fmt=panel.label_format)
            axes.set(title=panel.title, xlabel=panel.x_label, yticks=[])
            axes.margins(y=0.15)
            axes.spines[["left", "top", "right"]].set_visible(False)
        return figure

    def _repr_html_(self) -> str:
        picture = io.BytesIO()
        if importlib.util.find_spec("matplotlib"):
            self.plot().savefig(picture, format="png")
        return notebook.report(str(self), picture.getvalue())
