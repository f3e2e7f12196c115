"""Images that a Python program hands over directly, as a table to predict for."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import ExifTags, Image

from featcache.data.tables.table import COLUMNS, Table
from featcache.errors import FeatcacheError
from featcache.tasks import Task

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def listed_images(images: Any, task: Task, root: Path, scratch: Path) -> Table:
    """A table with a row for each image. Paths are relative to `root`, and PIL images are saved in `scratch`."""
    if task.paired:
        raise FeatcacheError("This run matches images with texts; give a table with `image` and `text` columns.")
    names, files = [], []
    for number, image in enumerate(
        images if isinstance(images, Iterable) and not isinstance(images, str) else [images]
    ):
        if isinstance(image, Image.Image):
            names.append(os.fsdecode(getattr(image, "filename", "")) or f"image {number}")
            files.append(_saved(image, scratch / str(number)).as_posix())
        elif isinstance(image, str | os.PathLike):
            names.append(os.fspath(image))
            files.append(Path(image).expanduser().as_posix())
        else:
            raise FeatcacheError(
                f"Cannot predict for a {type(image).__name__} (item {number} of the images); give paths or PIL images."
            )
    if not names:
        raise FeatcacheError("The list of images is empty; give at least one.")
    return Table(pd.DataFrame(dict.fromkeys(COLUMNS, "") | {"image": names}, dtype=str), task, root, files)


def _saved(image: Image.Image, path: Path) -> Path:
    """Save the image losslessly, with its orientation and colour profile, so that it is read as its file would be."""
    image.load()
    exif, profile = Image.Exif(), image.info.get("icc_profile")
    exif[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    options = {"format": "PNG", "compress_level": 1} if image.mode in _PNG_MODES else {"format": "TIFF"}
    image.save(path, exif=exif, icc_profile=profile, **options)
    return path
