import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from featcache.data.images import BadImage, open_image
from featcache.encoders.preprocessing import sample_image
from featcache.encoders.runtime import decoding


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def jpeg(mode="RGB", **options):
    sample_image(0, 301, 203).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The same profile under another name, with its red and blue primaries exchanged.
SWAPPED = SRGB.replace(b"rXYZ", b"####").replace(b"bXYZ", b"rXYZ").replace(b"####", b"bXYZ")
SWAPPED = SWAPPED.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
PLAIN = {
    "plain": jpeg(),
    "grey": jpeg("L"),
    "progressive": jpeg(progressive=True, subsampling=0),
    "tagged": jpeg(exif=exif(1), icc_profile=SRGB),
}
OTHER = {"turned": jpeg(exif=exif(6)), "cmyk": jpeg("CMYK"), "profiled": jpeg(icc_profile=SWAPPED)}


@pytest.mark.parametrize("kind", PLAIN | OTHER)
def test_the_short_cut_gives_pillows_pixels(kind, monkeypatch):
    data = (PLAIN | OTHER)[kind]
    monkeypatch.setattr(decoding, "is_detailed", lambda *header: False)
    monkeypatch.setattr(decoding, "is_periodic", lambda draft: False)
    if kind in PLAIN:
        monkeypatch.delattr(decoding, "open_image")
    for at_least in (None, 150, 100, 50, 20):
        np.testing.assert_array_equal(decoding.decode(data, at_least), open_image(data, at_least))


Y, X = np.mgrid[:600, :800]
SMOOTH = np.asarray(sample_image(0, 200, 150).resize((800, 600), Image.Resampling.BICUBIC).convert("L"))
TEXTURES = {
    "stripes": 255 * (X % 6 < 3),
    "stripes that a draft all but cancels": 128 + 120 * np.sin(2 * np.pi * X / 4.1),
    "a slanted patch": np.where((X < 400) & (Y < 300), 128 + 100 * np.sin(X + Y / 3), SMOOTH),
    "waves": SMOOTH + 50 * np.sin(1.4 * (X + 40 * np.sin(Y / 130))),
}


@pytest.mark.parametrize("orientation", [1, 3])
@pytest.mark.parametrize("texture", [None, *TEXTURES])
def test_fine_regular_texture_is_decoded_whole(texture, orientation):
    image = Image.fromarray(TEXTURES.get(texture, SMOOTH).clip(0, 255).astype(np.uint8))
    image.save(file := io.BytesIO(), "JPEG", quality=85, exif=exif(orientation))
    assert decoding.decode(file.getvalue(), 150).shape[:2] == ((600, 800) if texture else (150, 200))


@pytest.mark.parametrize("padding", [b"", bytes(20_000)], ids=["cut", "filled with zeros"])
def test_a_cut_jpeg_is_still_a_bad_image(padding):
    with pytest.raises(BadImage, match="cut short"):
        decoding.decode(PLAIN["plain"][:-2000] + padding, None)
