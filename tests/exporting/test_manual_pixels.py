"""The manual's code makes the very pixels that featcache gives a backbone."""

import json
from itertools import product

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from featcache.data.images import open_image
from featcache.encoders.preprocessing import Preprocessing, sample_image


@pytest.mark.parametrize("fit", ["shortest", "longest", "squash"])
def test_every_way_of_resizing(manual, fit):
    shapes = [((32, 32), (32, 32)), ((32, 32), (37, 37)), ((24, 40), (27, 45))]
    images = [sample_image(0, *size) for size in ((50, 50), (61, 43), (43, 67), (20, 90), (7, 5), (333, 250))]
    for (size, resize), how, round_crop, image in product(shapes, ("bicubic", "bilinear"), (True, False), images):
        steps = Preprocessing(size, resize, fit, how, (), (), (9, 99, 199), round_crop)
        settings = {key: value for key, value in json.loads(json.dumps(steps.settings)).items() if value != []}
        assert np.array_equal(manual["resized"](image, **settings), steps.centre(image)), (steps, image.size)


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return {"exif": exif}


def red_for_blue():
    """A colour profile that is far from sRGB."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return {"icc_profile": profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")}


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *(("a.jpg", "RGB", turned(orientation)) for orientation in (3, 5, 6)),
        ("a.tif", "RGB", turned(8)),
        ("a.png", "RGBA", turned(6)),
        ("a.png", "LA", {}),
        ("a.gif", "P", {"transparency": 1}),
        ("a.png", "1", {}),
        ("a.jpg", "L", red_for_blue()),
        ("a.jpg", "CMYK", {}),
        ("a.jpg", "RGB", red_for_blue()),
        ("a.png", "RGBA", red_for_blue()),
        ("a.jpg", "RGB", {"icc_profile": b"damaged"}),
    ],
)
def test_orientation_transparency_and_colours(manual, tmp_path, name, mode, options):
    image = sample_image(0, 40, 30)
    image = image.quantize(4) if mode == "P" else image.convert(mode)
    if "A" in mode:
        image.putalpha(sample_image(1, 40, 30).convert("L"))
    image.save(tmp_path / name, **options)
    assert np.array_equal(manual["read"](tmp_path / name), open_image((tmp_path / name).read_bytes()))


def test_a_deep_grey_image_is_refused_and_not_clipped(manual, tmp_path):
    Image.fromarray(np.full((8, 8), 3000, np.uint16)).save(tmp_path / "deep.png")
    with pytest.raises(ValueError, match="more than 8 bits"):
        manual["read"](tmp_path / "deep.png")
