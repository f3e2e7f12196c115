"""Bytes to pixels, with a short cut for JPEGs that need no correction.

Pillow holds the GIL for a good part of each image, which caps any number of threads at a few thousand
images a second. simplejpeg is the same libjpeg-turbo, gives the same pixels, and hardly holds it at all.
"""

from contextlib import suppress
from io import BytesIO

import numpy as np
import simplejpeg
from PIL import JpegImagePlugin

from featcache.data.images import MAX_PIXELS, open_image, srgb_transform, upright_turn
from featcache.data.images.ranges import PixelRange
from featcache.encoders.runtime.jpeg_drafts import is_detailed, is_periodic

APP1, APP2, START_OF_SCAN = 0xE1, 0xE2, 0xDA  # JPEG markers: EXIF or XMP, colour profile, pixels


def decode(data: bytes, at_least: int | None, pixel_range: PixelRange = "plain") -> np.ndarray:
    """`open_image` as uint8 [height, width, 3]. A JPEG is decoded whole if a smaller scale could show moiré."""
    if at_least and _is_large_and_smooth(data, at_least):
        draft = _decoded(data, at_least, pixel_range)
        if not is_periodic(draft):
            return draft
    return _decoded(data, None, pixel_range)


def _is_large_and_smooth(data: bytes, at_least: int) -> bool:
    with suppress(Exception):  # it is no JPEG, or a damaged one
        if min(simplejpeg.decode_jpeg_header(data)[:2]) >= 2 * at_least:
            return not is_detailed(JpegImagePlugin.JpegImageFile(BytesIO(data)), len(data))
    return False


def _decoded(data: bytes, at_least: int | None, pixel_range: PixelRange) -> np.ndarray:
    with suppress(Exception):  # whatever is odd is Pillow's to read, or to give a reason for
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if colours in ("YCbCr", "Gray") and height * width <= MAX_PIXELS and _needs_no_correction(data):
            shrink = next((n for n in (8, 4, 2) if at_least and min(height, width) >= n * at_least), 1)
            if min(height, width) >= 64:  # of smaller ones, a different scale can round to the same size
                return simplejpeg.decode_jpeg(data, min_height=-(-height // shrink), min_width=-(-width // shrink))
    return np.array(open_image(data, at_least, pixel_range))


def _needs_no_correction(jpeg: bytes) -> bool:
    """Whether the image is upright and in sRGB as stored."""
    at = 2
    while jpeg[at] == 0xFF and jpeg[at + 1] not in (APP1, APP2, START_OF_SCAN, 0xFF):
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    if jpeg[at : at + 2] == bytes((0xFF, START_OF_SCAN)):
        return True
    header = JpegImagePlugin.JpegImageFile(BytesIO(jpeg))
    profile = header.info.get("icc_profile")
    return upright_turn(header) is None and (profile is None or srgb_transform(profile, "RGB") is None)
