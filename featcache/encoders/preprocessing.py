"""How a picture becomes an encoder's input. The settings are data, and travel with the weights."""

import math
import random
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image

Fit = Literal["shortest", "longest", "squash"]

VIEW_AREA = (0.5, 1.0)  # of the picture
VIEW_ASPECT = 4 / 3  # the most that a view's shape departs from the input's


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop (or pad) about the centre, normalise. Sizes are (height, width)."""

    size: tuple[int, int]
    resize: tuple[int, int]
    fit: Fit  # the side that is made to match `resize`; "squash" matches both
    interpolation: str  # one of Pillow's filters, in lower case
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fill: tuple[int, ...] = (0, 0, 0)  # around a picture fitted by its longest side
    round_crop: bool = True  # torchvision rounds an odd margin to even; transformers rounds it down

    def centre(self, picture: Image.Image, exact: bool = True) -> Image.Image:
        """The input-sized picture. Unless `exact`, the part to be cropped away is not resized first."""
        height, width = self.size
        wide, high = self._resized(*picture.size)
        left, top = self._margin(wide - width), self._margin(high - height)
        # A sliver of 2 x 9,000 pixels would take gigabytes to resize whole.
        if wide >= width and high >= height and (not exact or wide * high > 100 * width * height):
            x, y = picture.width / wide, picture.height / high
            right, bottom = min((left + width) * x, picture.width), min((top + height) * y, picture.height)
            return picture.resize((width, height), self._filter, (left * x, top * y, right, bottom))
        canvas = Image.new("RGB", (width, height), self.fill)
        canvas.paste(picture.resize((wide, high), self._filter), (-left, -top))
        return canvas

    def view(self, picture: Image.Image, seed: str) -> Image.Image:
        """A random crop, mirrored half of the time, that depends on `seed` and nothing else."""
        height, width = self.size
        # `random()` alone is promised to give the same numbers in every Python.
        area, shape, left, top, mirror = (draw() for draw in [random.Random(seed).random] * 5)
        pixels = picture.width * picture.height * (VIEW_AREA[0] + area * (VIEW_AREA[1] - VIEW_AREA[0]))
        aspect = width / height * VIEW_ASPECT ** (2 * shape - 1)
        wide, high = min(math.sqrt(pixels * aspect), picture.width), min(math.sqrt(pixels / aspect), picture.height)
        left, top = left * (picture.width - wide), top * (picture.height - high)
        view = picture.resize((width, height), self._filter, (left, top, left + wide, top + high))
        return view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirror < 0.5 else view

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        """uint8 [n, height, width, 3] to float32 [n, 3, height, width], channels-last in memory."""
        scaled = pixels.permute(0, 3, 1, 2).float().div_(255)
        for channel, (mean, std) in enumerate(zip(self.mean, self.std, strict=True)):
            scaled[:, channel].sub_(mean).div_(std)  # with scalars, nothing is copied to the device
        return scaled

    def __call__(self, picture: Image.Image) -> torch.Tensor:
        """The upstream transform: an RGB picture to float32 [3, height, width]."""
        return self.normalise(torch.from_numpy(np.array(self.centre(picture)))[None])[0]

    @property
    def _filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _resized(self, wide: int, high: int) -> tuple[int, int]:
        height, width = self.resize
        if self.fit == "squash":
            return width, height
        if self.fit == "shortest" and height == width:
            return (width, int(width * high / wide)) if wide <= high else (int(height * wide / high), height)
        ratio = (min if self.fit == "shortest" else max)(high / height, wide / width)
        return max(1, round(wide / ratio)), max(1, round(high / ratio))

    def _margin(self, excess: int) -> int:
        return round(excess / 2) if self.round_crop and excess > 0 else int(excess / 2)


def sample_picture(seed: int, width: int = 333, height: int = 250) -> Image.Image:
    """A stand-in for a photo, with flat areas, edges and grain, on which to compare two ways of encoding."""
    generator = np.random.default_rng(seed)
    layers = [
        Image.fromarray(generator.integers(256, size=(cells, cells, 3), dtype=np.uint8)).resize((width, height), how)
        for cells, how in ((3, Image.Resampling.BICUBIC), (7, Image.Resampling.NEAREST), (90, Image.Resampling.BICUBIC))
    ]
    return Image.blend(Image.blend(layers[0], layers[1], 0.4), layers[2], 0.15)
