"""Figures as plain data. A head may return some, the run stores them, and a report draws them without torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import PlainSerializer, PlainValidator, PositiveInt


def _floats(values: ArrayLike) -> list[float]:
    return np.asarray(values, float).ravel().tolist()


Numbers = Annotated[ArrayLike, PlainValidator(_floats), PlainSerializer(_floats)]


@dataclass(frozen=True)
class Series:
    kind: Literal["line", "dots", "rings", "bars"]
    x: Numbers
    y: Numbers
    """A point with a NaN is left out, and breaks a line."""
    name: str = ""
    """The legend shows it, unless it is empty."""
    colour: int = 0
    """A position in the report's palette of eight colours."""
    tips: Sequence[str] = ()
    """The tooltip of each dot or bar."""

    def __post_init__(self) -> None:
        if len({np.size(self.x), np.size(self.y), len(self.tips) or np.size(self.x)}) > 1:
            raise ValueError("A series needs one y for each x, and either no tips or one for each x.")


@dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[Series]
    x_label: str = ""
    y_label: str = ""
    """A chart without a `y_label` has no axes, which suits a t-SNE."""
    categories: Sequence[str] = ()
    """Names for x = 0, 1, 2 and so on."""


@dataclass(frozen=True)
class Figure:
    charts: Sequence[Chart]
    caption: str = ""
    shape: tuple[PositiveInt, PositiveInt] = (500, 310)
    """The width and height of each chart, in pixels."""
