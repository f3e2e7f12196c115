"""Figures as files for a paper. Only this module imports matplotlib, and it leaves pyplot's state alone."""

import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from featcache.atomic_files import output

from .charts import Chart, Figure

PAGE_WIDTH = 1040
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",  # text stays text, in any script
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "font.size": 9,
    "axes.titlesize": 10,
}


@contextmanager
def drawing(width: float, height: float, paths: Iterable[Path]) -> Iterator[Canvas]:
    """A canvas of this size in inches, which is then saved in the format of each path's suffix."""
    with mpl.rc_context(STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        canvas = Canvas((width, height), layout="constrained")
        yield canvas
        for path in paths:
            with output(path) as file:
                canvas.savefig(file, format=path.suffix[1:].lower(), dpi=150, metadata={"Creator": "featcache"})
            canvas.set_layout_engine(None)  # laying out takes as long as drawing, and serves every format
            if path.suffix != ".svg" and any("Glyph" in str(warning.message) for warning in caught):
                logging.getLogger("featcache").warning("matplotlib's font lacks letters of %s; SVG has all.", path)


def printable(text: str, longest: int = 70) -> str:
    """A control character would make the SVG unreadable."""
    text = "".join(char if char.isprintable() else " " for char in text)
    return text if len(text) <= longest else text[: longest - 1] + "…"


def save_figure(figure: Figure, folder: Path) -> None:
    (width, height), legend = figure.shape, figure.legend
    columns = min(len(figure.charts), PAGE_WIDTH // width)
    rows, paths = math.ceil(len(figure.charts) / columns), [folder / f"{figure.name}.{kind}" for kind in ("svg", "pdf")]
    with drawing(max(columns * width / 100, 7), rows * height / 100 + 0.6, paths) as canvas:
        for place, chart in enumerate(figure.charts, 1):
            _draw(chart, canvas.add_subplot(rows, columns, place))
        marks = [Line2D([], [], color=series.colour, marker="o", linestyle="") for series in legend]
        names = [printable(series.name) for series in legend]
        across = max(1, 100 // (8 + max(map(len, names), default=0)))
        canvas.legend(marks, names, loc="outside lower center", ncols=across, frameon=False)


def _draw(chart: Chart, axes: Axes) -> None:
    for series in chart.series:
        if series.kind == "line":
            axes.plot(series.x, series.y, color=series.colour, linewidth=1.4)
        elif series.kind == "bars":
            # One artist for all the bars: a thousand rectangles would take seconds.
            edges = [edge for x in series.x for edge in (x - 0.4, x + 0.4)]
            heights = [height for y in series.y for height in (0 if math.isnan(y) else y, 0)][:-1]
            axes.stairs(heights, edges, fill=True, color=series.colour, linewidth=0)
        elif series.kind == "dots":
            axes.scatter(series.x, series.y, 18, series.colour, linewidths=0)
        else:
            axes.scatter(series.x, series.y, 12, "none", edgecolors=series.colour, linewidths=0.7, alpha=0.7)
    axes.set(title=printable(chart.title), xlabel=printable(chart.x_label), ylabel=chart.y_label)
    if not chart.y_label:
        axes.set(xticks=[], yticks=[])
        return
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    if chart.categories:
        names = [printable(name, 14) for name in chart.categories]
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if len(names) > 8 else {}
        axes.set_xticks(range(len(names)), names, **slant)
