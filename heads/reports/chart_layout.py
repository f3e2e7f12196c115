"""Where the parts of a figure go, in pixels. `templates/figure.svg` draws them, for the page and for files alike."""

import math

import numpy as np

from ..runs.charts import Chart, Figure, Series

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c6d31")
"""Mostly Okabe and Ito's palette, whose colours colour-blind readers can tell apart."""
PAGE_WIDTH = 1040


class Axis:
    """Maps values to the pixels from `start` to `end`, and chooses round values for the ticks."""

    def __init__(self, values: np.ndarray, start: float, end: float, margin: float | None = None) -> None:
        values = values[np.isfinite(values)]
        low, high = (float(values.min()), float(values.max())) if len(values) else (0, 1)
        span = high - low or 1
        margin = 0.04 * span if margin is None else margin
        self.low, self.high, self.start, self.end = low - margin, high + margin, start, end
        power = 10 ** math.floor(math.log10(span / 6))
        step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 6)
        step = max(step, 1) if (values == values.round()).all() else step
        self.ticks = step * np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1)

    def __call__(self, values: np.ndarray | float) -> np.ndarray:
        return np.round(self.start + (values - self.low) / (self.high - self.low) * (self.end - self.start), 1)


class ChartLayout:
    def __init__(self, chart: Chart, width: int, height: int) -> None:
        bars = any(series.kind == "bars" for series in chart.series)
        x = np.hstack([np.arange(len(chart.categories)), *(series.x for series in chart.series)])
        y = np.hstack([[0.0] * bars, *(series.y for series in chart.series)])
        self.slanted = any(text_width(name) > (width - 64) / len(chart.categories) for name in chart.categories)
        """Whether the names of the categories are too long to stand side by side."""
        left, bottom = (56, 90 if self.slanted else 46) if chart.y_label else (2, 4)
        self.x = Axis(x, left, width - 10, 0.7 if bars or chart.categories else None)
        self.y = Axis(y, height - bottom, 28)
        self.bar_width = round(max(0.8 * (self.x.end - self.x.start) / (self.x.high - self.x.low), 0.5), 2)

    def points(self, series: Series) -> list[tuple[float, float, str, bool]]:
        """Each finite point's x, y and tip, and whether a line joins it to the point before it."""
        x, y = self.x(np.asarray(series.x)), self.y(np.asarray(series.y))
        finite, tips = np.isfinite(x + y), series.tips or [series.name] * len(x)
        return [(x[n], y[n], tips[n], n > 0 and finite[n - 1]) for n in np.flatnonzero(finite).tolist()]


class FigureLayout:
    """The charts fill a grid as wide as the page, and the legend fills a second grid below it."""

    def __init__(self, figure: Figure) -> None:
        self.legend = {series.name: series.colour for chart in figure.charts for series in chart.series if series.name}
        self.entry_width = min(40 + max(map(text_width, self.legend), default=0), PAGE_WIDTH)
        self.columns = max(1, min(len(figure.charts), PAGE_WIDTH // figure.shape[0]))
        self.width = max(self.columns * figure.shape[0], self.entry_width)
        self.legend_columns = self.width // self.entry_width
        self.legend_top = math.ceil(len(figure.charts) / self.columns) * figure.shape[1]
        self.height = self.legend_top + 20 * math.ceil(len(self.legend) / self.legend_columns) + 4


def text_width(text: str) -> int:
    """An estimate, since the reader's font is unknown. Chinese, Japanese and Korean characters are twice as wide."""
    return sum(13 if ord(char) >= 0x2E80 else 7 for char in text)
