"""Charts as plain data, and their layout. The page draws them as SVG; `saving` draws them with matplotlib."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c6d31")
"""Mostly Okabe and Ito's, which colour-blind readers can tell apart."""


@dataclass(frozen=True)
class Series:
    kind: Literal["line", "dots", "rings", "bars"]
    name: str
    """Shown in the legend, unless it is empty."""
    colour: str
    x: np.ndarray
    y: np.ndarray
    """A NaN is left out, and breaks a line."""
    tips: Sequence[str] = ()
    """What the pointer shows for each dot or bar."""


@dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[Series]
    x_label: str = ""
    y_label: str = ""
    """Without it the chart has no axes, as distances in a t-SNE have no unit."""
    categories: Sequence[str] = ()
    """Names for x = 0, 1, 2..."""


@dataclass(frozen=True)
class Figure:
    name: str
    """Its file's name: ours, and never a user's text."""
    caption: str
    charts: Sequence[Chart]
    shape: tuple[int, int] = (500, 290)
    """The width and height of one chart, in pixels."""

    @property
    def legend(self) -> list[Series]:
        return list({series.name: series for chart in self.charts for series in chart.series if series.name}.values())


class Axis:
    """Maps values to the pixels from `start` to `end`."""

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


class Layout:
    """Where the parts of a chart go in an image of this size."""

    def __init__(self, chart: Chart, width: int, height: int) -> None:
        bars = any(series.kind == "bars" for series in chart.series)
        x = np.concatenate([np.arange(len(chart.categories)), *(series.x for series in chart.series)])
        y = np.concatenate([[0.0] * bars, *(series.y for series in chart.series)])
        left, bottom = (56, 42) if chart.y_label else (2, 2)
        self.x = Axis(x, left, width - 8, 0.7 if bars or chart.categories else None)
        self.y = Axis(y, height - bottom, 8)
        self.bar = round(max(0.8 * (self.x.end - self.x.start) / (self.x.high - self.x.low), 0.5), 2)

    def path(self, series: Series) -> str:
        """SVG path data. Every point is also a step of no length, so that a lone one shows."""
        steps, command = [], "M"
        for x, y in zip(self.x(series.x).tolist(), self.y(series.y).tolist(), strict=True):
            if math.isfinite(y):
                steps.append(f"{command}{x} {y}h0")
            command = "L" if math.isfinite(y) else "M"
        return "".join(steps)

    def points(self, series: Series) -> list[tuple[float, float, str]]:
        tips = series.tips or [series.name] * len(series.x)
        points = zip(self.x(series.x).tolist(), self.y(series.y).tolist(), tips, strict=True)
        return [point for point in points if math.isfinite(point[1])]
