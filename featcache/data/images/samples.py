"""Reads the raw pixel values of the files that Pillow clips, misreads or does not know: deep, multichannel and DICOM.

Each format has a function that looks only at the header, and returns the image's `Depth` and a function that decodes
it. The decoding libraries are imported only when such a file is met.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from typing import Any, Literal

import numpy as np
from PIL import ExifTags, Image

from featcache.data.images.limits import MAX_PIXELS, BadImage, failures_explained, limit_pixels

Depth = Literal["", "8-bit", "deep"]
"""Which kind of image a file holds.

"" is an ordinary image, which Pillow reads. "8-bit" is read by this module but needs no pixel range. "deep" has more
than 8 bits, signed integers or floats, and needs a pixel range.
"""

_GDAL_NO_DATA = 42113
_MOST_BANDS = 32

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # a damaged file is reported with its name instead


@dataclass(frozen=True)
class Samples:
    values: np.ndarray
    """[height, width, 1 or 3], in the stored type."""
    alpha: np.ndarray | None = None
    no_data: float | None = None
    """The value that the file declares to be no measurement."""
    zero_is_white: bool = False
    orientation: int = 1
    profile: bytes | None = None


_Found = tuple[Depth, Callable[[], Samples]] | None


def depth_of(data: bytes) -> Depth:
    """Return the image's `Depth`, judging by its header alone."""
    found = _recognised(data)
    return found[0] if found else ""


def read_samples(data: bytes) -> Samples | None:
    """Return the raw values of the first frame, or None for an ordinary image."""
    found = _recognised(data)
    with failures_explained():
        return found[1]() if found else None


def is_dicom(data: bytes) -> bool:
    return data[128:132] == b"DICM"


def _recognised(data: bytes) -> _Found:
    try:
        if is_dicom(data):
            return _dicom(data)
        return next((reader(data) for starts, reader in _READERS if data.startswith(starts)), None)
    except (ImportError, MemoryError):
        raise
    except Exception:  # Pillow may still read a file with a damaged header, or else will say why not
        return None


def _png(data: bytes) -> _Found:
    def read() -> Samples:
        from imagecodecs import png_decode

        header = Image.open(BytesIO(data), formats=["PNG"])
        limit_pixels(*header.size)
        values = np.atleast_3d(png_decode(data))
        colours = 3 if values.shape[2] >= 3 else 1
        orientation = 1
        with suppress(Exception):  # damaged metadata does not spoil sound pixels
            orientation = Image.Image.getexif(header).get(ExifTags.Base.Orientation, 1)  # PNG's own would decode again
        alpha = values[..., colours] if values.shape[2] > colours else None
        return Samples(values[..., :colours], alpha, orientation=orientation, profile=header.info.get("icc_profile"))

    return ("deep", read) if data[24] == 16 else None


def _deep_grey(data: bytes) -> _Found:
    """PGM, PFM and JPEG 2000, whose values Pillow returns without clipping."""
    image = Image.open(BytesIO(data), formats=["PPM", "JPEG2000"])

    def read() -> Samples:
        limit_pixels(*image.size)
        return Samples(np.atleast_3d(np.asarray(image)))

    return ("deep", read) if image.mode.startswith(("I", "F")) else None


def _tiff(data: bytes) -> _Found:
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

    file = TiffFile(BytesIO(data), _multifile=False)  # the features must follow from these bytes alone
    page: Any = file.pages.first
    if page.photometric not in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
        return None
    is_rgb = page.photometric == PHOTOMETRIC.RGB
    source, axes = (page, page.axes) if page.samplesperpixel > 1 else _channel_pages(file)
    axes = axes.replace("C", "S")
    sizes = dict(zip(axes, source.shape, strict=True))
    has_alpha = any(kind != EXTRASAMPLE.UNSPECIFIED for kind in page.extrasamples[:1])
    bands = 3 if is_rgb else sizes.get("S", 1) - has_alpha
    stated = (file.imagej_metadata or {}).get("channels", 1)
    deep = page.dtype not in (np.uint8, np.bool_)
    # OME's list of channels comes last in the file. Without it, the first channel would pass for a grey image.
    is_cut = not is_rgb and not page.description and _next_page(file, data) >= len(data)

    def read() -> Samples:
        limit_pixels(sizes["X"], sizes["Y"])
        if is_cut or (not is_rgb and sizes.get("S", 1) < stated):
            raise BadImage("the file is cut short, and lacks some of its channels")
        if bands not in (1, 3):
            raise BadImage(f"it has {bands} channels, and a backbone takes grey or RGB; save one or three of them")
        if source.size > 4 * MAX_PIXELS:
            raise BadImage("it is too large a stack; save the plane that you want as a file of its own")
        values = source.asarray(maxworkers=1)[tuple(slice(None) if axis in "YXS" else 0 for axis in axes)]
        kept = [axis for axis in axes if axis in "YXS"]
        values = np.atleast_3d(values.transpose([kept.index(axis) for axis in "YXS" if axis in kept]))
        no_data = None
        with suppress(TypeError, ValueError):
            no_data = float(page.tags.valueof(_GDAL_NO_DATA))
        return Samples(
            values[..., :bands],
            values[..., bands] if has_alpha else None,
            no_data,
            page.photometric == PHOTOMETRIC.MINISWHITE,
            page.tags.valueof(ExifTags.Base.Orientation, 1),
            page.iccprofile,
        )

    return ("deep" if deep else "8-bit", read) if deep or is_cut or (max(bands, stated) > 1 and not is_rgb) else None


def _next_page(file: Any, data: bytes) -> int:
    """The offset at which the page after the last readable one should be. It is 0 in a whole file."""
    pointer = data[(start := file.pages.next_page_offset) : start + file.tiff.offsetsize]
    return int.from_bytes(pointer, "little" if file.byteorder == "<" else "big")


def _channel_pages(file: Any) -> tuple[Any, str]:
    """The pages that make the first image of a TIFF with one sample to a pixel, and their axes."""
    if file.is_imagej or file.is_ome or file.is_shaped:
        series = file.series[0]
        if "C" in series.axes:
            return series, series.axes
        # Given an array [height, width, bands], tifffile writes each row as a page.
        if series.axes == "QYX" and series.shape[2] <= min(_MOST_BANDS, min(series.shape[:2]) // 2):
            return series, "YXS"
    return file.pages.first, file.pages.first.axes


def _dicom(data: bytes) -> _Found:
    from pydicom import dcmread, pixels

    scan = dcmread(BytesIO(data))
    colours = scan.get("PhotometricInterpretation")
    mapping = scan  # an enhanced DICOM file keeps its rescaling with its frames
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        with suppress(AttributeError, IndexError):
            mapping = getattr(scan, groups)[0].PixelValueTransformationSequence[0]
    slope, intercept = mapping.get("RescaleSlope") or 1, mapping.get("RescaleIntercept") or 0
    rescaled = "ModalityLUTSequence" in mapping or (slope, intercept) != (1, 0)

    def read() -> Samples:
        if "Rows" not in scan:
            raise BadImage("it is a DICOM file without an image; leave it out")
        limit_pixels(scan.Columns, scan.Rows)
        syntax = scan.file_meta.TransferSyntaxUID
        try:
            stored = pixels.pixel_array(scan, index=0)
        except (RuntimeError, NotImplementedError) as error:
            raise BadImage(
                f"no installed decoder reads this DICOM file ({syntax.name}); run `pip install 'pylibjpeg[all]'`"
            ) from error
        if colours == "PALETTE COLOR":
            shown = pixels.apply_color_lut(stored, scan)[..., :3]
            return Samples((shown >> 8 * (shown.itemsize - 1)).astype(np.uint8))
        values = pixels.apply_modality_lut(stored, mapping) if rescaled else stored
        padding = values[stored == scan.get("PixelPaddingValue")]
        return Samples(np.atleast_3d(values), None, padding[0] if len(padding) else None, colours == "MONOCHROME1")

    deep = colours != "PALETTE COLOR" and (rescaled or scan.get("BitsAllocated", 8) > 8)
    return "deep" if deep or scan.get("PixelRepresentation") else "8-bit", read


_READERS: tuple[tuple[tuple[bytes, ...], Callable[[bytes], _Found]], ...] = (
    ((b"\x89PNG",), _png),
    ((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), _tiff),
    ((b"P2", b"P5", b"Pf", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  "), _deep_grey),
)
