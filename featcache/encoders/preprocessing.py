"""How an image becomes an encoder's input. The settings are data, and travel with the weights."""

import math
import random
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from PIL import Image

from featcache.accel.simd_resize import SIMD_FILTERS, simd_resize

Fit = Literal["shortest", "longest", "squash"]

SLIVER = 100  # times the input's area; so long an image is cropped first, as resizing it whole could take gigabytes
LEAST_VIEW_AREA = 0.5  # of the image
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
    fill: tuple[int, ...] = (0, 0, 0)  # around an image fitted by its longest side
    round_crop: bool = True  # torchvision rounds an odd margin to even; transformers rounds it down

    takes_drafts: ClassVar[bool] = True  # whether a JPEG may be decoded at a fraction of its size

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self)

    def centre(self, image: Image.Image) -> Image.Image:
        """The input-sized image, exactly as the upstream transform makes it."""
        height, width = self.size
        wide, high, left, top = self._geometry(*image.size)
        if wide * high > SLIVER * width * height:
            x, y = image.width / wide, image.height / high
            right, bottom = min((left + width) * x, image.width), min((top + height) * y, image.height)
            return image.resize((width, height), self._filter, (left * x, top * y, right, bottom))
        canvas = Image.new("RGB", (width, height), self.fill)
        canvas.paste(image.resize((wide, high), self._filter), (-left, -top))
        return canvas

    def box(self, wide: int, high: int) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of what `centre` shows, as shares of the image. Padding lies outside."""
        wide, high, left, top = self._geometry(wide, high)
        return left / wide, top / high, (left + self.size[1]) / wide, (top + self.size[0]) / high

    def quick_centre(self, pixels: np.ndarray) -> np.ndarray:
        """`centre` on uint8 [height, width, 3], to within a level or two and several times as fast."""
        height, width = self.size
        wide, high, left, top = self._geometry(pixels.shape[1], pixels.shape[0])
        if wide < width or high < height or wide * high > SLIVER * width * height:
            return np.asarray(self.centre(Image.fromarray(pixels)))
        return self._resized(pixels, wide, high)[top : top + height, left : left + width]

    def view(self, pixels: np.ndarray, seed: str, least_area: float = LEAST_VIEW_AREA) -> np.ndarray:
        """A random crop of uint8 [height, width, 3], mirrored half of the time, that depends only on `seed`."""
        (height, width), (rows, columns) = self.size, pixels.shape[:2]
        draw = random.Random(seed).random  # the one method that gives the same numbers in every Python
        area = rows * columns * (1 - draw() * (1 - least_area))
        aspect = width / height * VIEW_ASPECT ** (2 * draw() - 1)
        wide, high = min(math.ceil((area * aspect) ** 0.5), columns), min(math.ceil((area / aspect) ** 0.5), rows)
        left, top = round(draw() * (columns - wide)), round(draw() * (rows - high))
        view = self._resized(pixels[top : top + high, left : left + wide], width, height)
        return view[:, ::-1] if draw() < 0.5 else view

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        """uint8 [n, height, width, 3] to float32 [n, 3, height, width], channels-last in memory."""
        scaled = pixels.permute(0, 3, 1, 2).float().div_(255)
        for channel, (mean, std) in enumerate(zip(self.mean, self.std, strict=True)):
            scaled[:, channel].sub_(mean).div_(std)  # with scalars, nothing is copied to the device
        return scaled

    def __call__(self, image: Image.Image) -> torch.Tensor:
        """The upstream transform: an RGB image to float32 [3, height, width]."""
        return self.normalise(torch.from_numpy(np.array(self.centre(image)))[None])[0]

    @property
    def _filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _resized(self, pixels: np.ndarray, wide: int, high: int) -> np.ndarray:
        if self.interpolation not in SIMD_FILTERS:
            return np.asarray(Image.fromarray(pixels).resize((wide, high), self._filter))
        return simd_resize(pixels, (high, wide), self.interpolation)

    def _geometry(self, wide: int, high: int) -> tuple[int, int, int, int]:
        """The width and height to resize to, and the crop's left and top edges there (negative to pad)."""
        height, width = self.resize
        if self.fit == "squash":
            wide, high = width, height
        elif self.fit == "shortest" and height == width:
            wide, high = (width, int(width * high / wide)) if wide <= high else (int(height * wide / high), height)
        else:
            ratio = (min if self.fit == "shortest" else max)(high / height, wide / width)
            wide, high = max(1, round(wide / ratio)), max(1, round(high / ratio))
        return wide, high, self._margin(wide - self.size[1]), self._margin(high - self.size[0])

    def _margin(self, excess: int) -> int:
        return round(excess / 2) if self.round_crop and excess > 0 else int(excess / 2)


@dataclass(frozen=True, kw_only=True)
class CustomTransform(Preprocessing):
    """A user's transform, which replaces resizing, cropping and normalising.

    The engine then passes around its floats [height, width, channels] instead of bytes.
    """

    function: Callable[[Image.Image], torch.Tensor]

    takes_drafts: ClassVar[bool] = False  # it may crop without resizing

    @classmethod
    def of(cls, function: Callable[[Image.Image], torch.Tensor], shape: tuple[int, ...]) -> Self:
        size = shape[1], shape[2]
        return cls(size, size, "squash", "nearest", (), (), function=function)

    @property
    def settings(self) -> dict[str, Any]:
        return {"size": self.size, "transform": "custom"}

    def centre(self, image: Image.Image) -> Any:
        return self.function(image).permute(1, 2, 0).numpy()

    def quick_centre(self, pixels: np.ndarray) -> np.ndarray:
        return self.centre(Image.fromarray(pixels))

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.permute(0, 3, 1, 2).contiguous()  # a user's module may call `view`


def sample_image(seed: int, width: int = 333, height: int = 250) -> Image.Image:
    """A synthetic image with flat areas, edges and grain, on which two ways of encoding can be compared."""
    generator = np.random.default_rng(seed)
    layers = [
        Image.fromarray(generator.integers(256, size=(cells, cells, 3), dtype=np.uint8)).resize((width, height), how)
        for cells, how in ((3, Image.Resampling.BICUBIC), (7, Image.Resampling.NEAREST), (90, Image.Resampling.BICUBIC))
    ]
    return Image.blend(Image.blend(layers[0], layers[1], 0.4), layers[2], 0.15)
