"""The bytes of an image file to an upright 8-bit sRGB image."""

from contextlib import suppress
from functools import cache, lru_cache
from io import BytesIO
from itertools import product

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from featcache.data.images.limits import BadImage, failures_explained, limit_pixels
from featcache.data.images.ranges import PixelRange, Range, scaled
from featcache.data.images.samples import Samples, is_dicom, read_samples

# Named, because Pillow would otherwise hand a PostScript file called x.jpg to Ghostscript.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "JPEG2000", "PSD", "ICO", "PCX", "QOI", "TGA")
_END_OF_JPEG = b"\xff\xd9"
_SWATCHES = np.array([list(product((64, 128, 192), repeat=3))], np.uint8)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(data: bytes, at_least: int | None = None, pixel_range: PixelRange = "plain") -> Image.Image:
    """Decode the first frame of `data`, whatever its file was called, to an upright RGB image laid on white.

    With `at_least`, a JPEG may be decoded at a half, quarter or eighth of its size, as long as both sides stay that
    long. A deep image is scaled from `pixel_range`, or from its own values if that says there are no deep images.
    It is safe to call from several threads.
    """
    if not data:
        raise BadImage("the file is empty")
    with failures_explained():
        if pixel_range is not None and (samples := read_samples(data)):
            picture = _from_samples(samples, pixel_range if isinstance(pixel_range, tuple) else None)
            turn = _UPRIGHT.get(samples.orientation)
        else:
            picture = _loaded(data, at_least)
            turn = upright_turn(picture)
        rgb = _to_rgb(picture)
        return rgb if turn is None else rgb.transpose(turn)


def _loaded(data: bytes, at_least: int | None) -> Image.Image:
    file = BytesIO(data)
    try:
        picture = Image.open(file, formats=_phone_formats() if data[4:8] == b"ftyp" else _FORMATS)
    except UnidentifiedImageError as error:
        raise BadImage(_what_else(data)) from error
    limit_pixels(*picture.size)
    if picture.format in ("JPEG", "MPO"):
        # An unfinished download is often padded with zeros, which decode without complaint.
        if data.endswith(b"\0\0") and data.find(_END_OF_JPEG, file.tell()) < 0:
            raise BadImage("the file is cut short, and padded with zeros")
        if at_least:
            picture.draft(None, (at_least, at_least))
    picture.load()
    return picture


def _from_samples(samples: Samples, span: Range | None) -> Image.Image:
    levels = scaled(samples, span)
    picture = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    if (alpha := samples.alpha) is not None:
        opaque = 1.0 if alpha.dtype.kind == "f" else float(np.iinfo(alpha.dtype).max)
        if span and alpha.max() <= span[1] + 1 < opaque:  # the alpha channel is as deep as the others
            opaque = float(alpha.max()) or opaque
        picture.putalpha(Image.fromarray(scaled(Samples(alpha), (0, opaque))))
    picture.info["icc_profile"] = samples.profile
    return picture


@cache
def _phone_formats() -> tuple[str, ...]:
    """HEIC and AVIF, whose decoders load only when such a file turns up."""
    from pillow_heif import register_heif_opener

    Image.init()
    register_heif_opener()
    return ("AVIF", "HEIF")


def _what_else(data: bytes) -> str:
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not an image (run `git lfs pull`)"
    if is_dicom(data):
        return "a damaged DICOM file, or one given to a run from before DICOM was read (extract and train again)"
    if data[:100].lstrip().startswith(b"<"):
        return "a web page or SVG, not an image"
    return "not an image in a known format, or its header is damaged"


def upright_turn(picture: Image.Image) -> Image.Transpose | None:
    """What makes a loaded image upright. TIFF and HEIC are turned by their decoders, which clear the tag."""
    with suppress(Exception):  # damaged metadata does not spoil sound pixels
        return _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _to_rgb(picture: Image.Image) -> Image.Image:
    profile = picture.info.get("icc_profile")
    if picture.mode.startswith(("I", "F")):
        picture = _to_8_bits(picture)
    alpha = None
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        alpha = picture.getchannel("A")
    if picture.mode not in ("RGB", "CMYK"):
        picture = picture.convert("RGB")
    if isinstance(profile, bytes) and (transform := srgb_transform(profile, picture.mode)):
        picture = transform.apply(picture)
    elif picture.mode == "CMYK":
        picture = picture.convert("RGB")
    return picture if alpha is None else Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)


@lru_cache(maxsize=16)
def srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The transform from an embedded colour profile, or None if that is sRGB already, damaged or for another mode."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
        # Names do not tell: Pixel phones call their wide gamut "sRGB EOTF with DCI-P3 Color Gamut".
        if mode != "RGB" or np.abs(np.asarray(transform.apply(Image.fromarray(_SWATCHES)), int) - _SWATCHES).max() > 2:
            return transform
    return None


def _to_8_bits(picture: Image.Image) -> Image.Image:
    """Deep grey scaled by its type's range, which is how caches and runs with no recorded range have read it."""
    stored, tags = np.asarray(picture), getattr(picture, "tag_v2", {})
    values = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0, neginf=0)
    bits = tags.get(ExifTags.Base.BitsPerSample, (32 if picture.mode == "F" else 16,))[0]
    if bits <= 16:
        white = 2**bits - 1
        if tags.get(ExifTags.Base.SampleFormat) == (2,):  # signed
            values += 2 ** (bits - 1)
    else:
        # Floats and 32-bit integers are containers for one of the usual ranges; filters overshoot it a little.
        peak = values.max()
        white = next((top for top in (1, 2**8 - 1, 2**16 - 1) if peak <= 1.5 * top), 2**31 - 1)
    values *= 255 / white
    grey = values.round().clip(0, 255).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # scanners' "zero is white"
        grey = 255 - grey
    if "transparency" in picture.info:
        grey[stored == picture.info["transparency"]] = 255
    return Image.fromarray(grey)
