"""Explanations as data, as a page and as a figure."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from featcache.errors import FeatcacheError

from ..reports.pages import refuse_others_file, render, write_page

FORMATS = (".html", ".png", ".pdf", ".svg")
HEAT = np.array([(0, 0, 60), (120, 28, 109), (237, 105, 37), (252, 255, 164)])
"""From nothing to the most: night blue, purple, orange, pale yellow."""


@dataclass(frozen=True, eq=False)
class Explanation:
    image: str
    picture: Image.Image = field(repr=False)
    label: str
    """The class that the maps are for."""
    probability: float
    maps: dict[str, np.ndarray] = field(repr=False)
    """By branch, [height, width] over `picture`, from 0 to 1; NaN where no backbone looked."""
    words: dict[str, float] = field(default_factory=dict)
    """CMLTNet's predicted words, with their probabilities."""
    text: str = ""
    tokens: list[tuple[str, float]] = field(default_factory=list)
    """For IGFE: how far this image, in place of the average one, moved each token, as a share of its length."""

    @property
    def title(self) -> str:
        return f"{Path(self.image).name}: {self.label} ({self.probability:.0%})"

    def panels(self) -> dict[str, Image.Image]:
        """The image, then each map laid over it."""
        panels, pixels = {"picture": self.picture}, np.asarray(self.picture)
        grey = np.asarray(self.picture.convert("L"))[..., None]
        for branch, values in self.maps.items():
            heat = np.stack([np.interp(values, np.linspace(0, 1, len(HEAT)), channel) for channel in HEAT.T], 2)
            mixed = np.where(np.isnan(heat), 150 + 0.3 * grey, 0.55 * heat + 0.45 * pixels)
            title = branch if np.nanmax(values) > 0 else f"{branch}: no region raises it"
            panels[title] = Image.fromarray(mixed.astype(np.uint8))
        return panels

    def _repr_html_(self) -> str:
        return render("explained.html", one=self)


@dataclass(frozen=True)
class Explanations:
    """One for each image, in order."""

    variant: str
    items: Sequence[Explanation]

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Explanation]:
        return iter(self.items)

    def __getitem__(self, position: int) -> Explanation:
        return self.items[position]

    def save(self, path: str | Path) -> None:
        """Write a page, or by the suffix a figure with a row for each image."""
        path = checked_output(path, [one.image for one in self])
        if path.suffix.lower() == ".html":
            values = {"subject": f"explanations of {self.variant}", "variant": self.variant, "explanations": self}
            write_page(path, render("explanations.html", **values))
            return

        from ..reports.saving import drawing, printable

        columns = 1 + len(self[0].maps)
        with drawing(2.4 * columns, 2.6 * len(self), [path]) as canvas:
            for one, part in zip(self, canvas.subfigures(len(self), squeeze=False)[:, 0], strict=True):
                moved = [token for token, _ in sorted(one.tokens, key=lambda token: -token[1])[:5]]
                details = [one.text, ", ".join(list(one.words)[:8]), f"moved most: {' '.join(moved)}" * bool(moved)]
                lines = (textwrap.fill(printable(line, 140), 30 * columns) for line in (one.title, *details) if line)
                part.suptitle("\n".join(lines), size=9)
                for axes, (title, picture) in zip(part.subplots(1, columns), one.panels().items(), strict=True):
                    axes.imshow(picture)
                    axes.set(xlabel=title, xticks=[], yticks=[], frame_on=False)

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
