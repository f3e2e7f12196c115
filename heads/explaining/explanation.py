"""Explanations as data, as a page and as a figure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from featcache.errors import FeatcacheError

from ..reports.pages import refuse_others_file, render, write_figure, write_page

FORMATS = (".html", ".png", ".pdf", ".svg")
HEAT = np.array([(0, 0, 60), (120, 28, 109), (237, 105, 37), (252, 255, 164)])
"""From nothing to the most: night blue, purple, orange, pale yellow."""


@dataclass(frozen=True, eq=False)
class Explanation:
    image: str
    """The image's file. `picture` has its pixels."""
    picture: Image.Image = field(repr=False)
    label: str
    """The class that the maps are for."""
    probability: float
    """NaN for retrieval, whose `label` gives the similarity."""
    maps: dict[str, np.ndarray] = field(repr=False)
    """By branch, [height, width] over `picture`, from 0 to 1; NaN where no backbone looked."""
    words: dict[str, float] = field(default_factory=dict)
    """The words that the head predicts, if any, with their probabilities."""
    text: str = ""
    tokens: list[tuple[str, float]] = field(default_factory=list)
    """How far the image moved the state of each token, as a share of its length, if the head measures that."""

    @property
    def title(self) -> str:
        return f"{Path(self.image).name}: {self.label}" + f" ({self.probability:.0%})" * (
            not np.isnan(self.probability)
        )

    @property
    def summary(self) -> list[str]:
        """The lines above the image's row in a figure."""
        moved = " ".join(token for token, _ in sorted(self.tokens, key=lambda token: -token[1])[:5])
        return list(filter(None, [self.title, self.text, ", ".join(self.words), moved and f"moved most: {moved}"]))

    def panels(self) -> dict[str, Image.Image]:
        """The image, then each map laid over it."""
        panels, pixels = {"image": self.picture}, np.asarray(self.picture)
        grey = np.asarray(self.picture.convert("L"))[..., None]
        for branch, values in self.maps.items():
            heat = np.stack([np.interp(values, np.linspace(0, 1, len(HEAT)), channel) for channel in HEAT.T], 2)
            mixed = np.where(np.isnan(heat), 150 + 0.3 * grey, 0.55 * heat + 0.45 * pixels)
            title = branch if np.nanmax(values) > 0 else f"{branch}: no region raises it"
            panels[title] = Image.fromarray(mixed.astype(np.uint8))
        return panels

    def _repr_html_(self) -> str:
        return render("explained.html", one=self)


class Explanations(list[Explanation]):
    """One for each image, in order."""

    def __init__(self, variant: str, items: Sequence[Explanation]) -> None:
        super().__init__(items)
        self.variant = variant

    def save(self, path: str | Path) -> None:
        """Write a page if the name ends in .html, and otherwise a figure with a row for each image."""
        path = checked_output(path, [one.image for one in self])
        if path.suffix.lower() == ".html":
            write_page(path, render("explanations.html", subject=f"explanations of {self.variant}", explanations=self))
        else:
            write_figure(path, render("explanations.svg", explanations=self))

    def _repr_html_(self) -> str:
        return "".join(one._repr_html_() for one in self)


def checked_output(path: str | Path, images: Sequence[str | Path]) -> Path:
    path = Path(path)
    if path.suffix.lower() not in FORMATS:
        raise FeatcacheError(f"Cannot write explanations to {path}; end the name in one of {', '.join(FORMATS)}.")
    if path.resolve() in (Path(image).resolve() for image in images):
        raise FeatcacheError(f"The explanations would overwrite the image {path}; give --out another name.")
    refuse_others_file(path)
    return path
