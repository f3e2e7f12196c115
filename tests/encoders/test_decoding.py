import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from featcache.encoders import decoding
from featcache.encoders.preprocessing import sample_picture
from featcache.pictures import BadPicture, open_picture


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def jpeg(mode="RGB", **options):
    sample_picture(0, 301, 203).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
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
    if kind in PLAIN:
        monkeypatch.delattr(decoding, "open_picture")
    for at_least in (None, 150, 100, 50, 20):
        np.testing.assert_array_equal(decoding.decode(data, at_least), open_picture(data, at_least))


@pytest.mark.parametrize("padding", [b"", bytes(20_000)], ids=["cut", "filled with zeros"])
def test_a_cut_jpeg_is_still_a_bad_picture(padding):
    with pytest.raises(BadPicture, match="cut short"):
        decoding.decode(PLAIN["plain"][:-2000] + padding, None)
