"""Decodes the bytes of an image file into an upright 8-bit sRGB image."""

from contextlib import suppress
from functools import cache, lru_cache
from io import BytesIO
from itertools import product

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from featcache.data.images.limits import BadImage, failures_explained, limit_pixels
from featcache.data.images.ranges import PixelRange, Range, scaled
from featcache.data.images.samples import Samples, is_dicom, read_samples

# The formats are listed, because Pillow would otherwise hand a PostScript file called x.jpg to Ghostscript.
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
    """Decode the first frame of `data` to an upright RGB image, with any transparency composited on white.

    With `at_least`, a JPEG may be decoded at a half, quarter or eighth of its size, as long as both sides keep that
    many pixels. A deep image (more than 8 bits, signed or float) is scaled from `pixel_range`. If that is "plain" or
    "8-bit", the image's own values give the range. This function is thread-safe.
    """
    if not data:
        raise BadImage("the file is empty")
    with failures_explained():
        if pixel_range is not None and (samples := read_samples(data)):
            image = _from_samples(samples, pixel_range if isinstance(pixel_range, tuple) else None)
            turn = _UPRIGHT.get(samples.orientation)
        else:
            image = _loaded(data, at_least)
            turn = upright_turn(image)
        rgb = _to_rgb(image)
        return rgb if turn is None else rgb.transpose(turn)


def _loaded(data: bytes, at_least: int | None) -> Image.Image:
    file = BytesIO(data)
    try:
        image = Image.open(file, formats=_phone_formats() if data[4:8] == b"ftyp" else _FORMATS)
    except UnidentifiedImageError as error:
        raise BadImage(_why_unidentified(data)) from error
    limit_pixels(*image.size)
    if image.format in ("JPEG", "MPO"):
        # An unfinished download is often padded with zeros, which decode without complaint.
        if data.endswith(b"\0\0") and data.find(_END_OF_JPEG, file.tell()) < 0:
            raise BadImage("the file is cut short, and padded with zeros")
        if at_least:
            image.draft(None, (at_least, at_least))
    image.load()
    return image


def _from_samples(samples: Samples, span: Range | None) -> Image.Image:
    levels = scaled(samples, span)
    image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    if (alpha := samples.alpha) is not None:
        opaque = 1.0 if alpha.dtype.kind == "f" else float(np.iinfo(alpha.dtype).max)
        if span and alpha.max() <= span[1] + 1 < opaque:  # the alpha channel is as deep as the others
            opaque = float(alpha.max()) or opaque
        image.putalpha(Image.fromarray(scaled(Samples(alpha), (0, opaque))))
    image.info["icc_profile"] = samples.profile
    return image


@cache
def _phone_formats() -> tuple[str, ...]:
    """Register the HEIC and AVIF decoders and return their names. They are loaded only when such a file is met."""
    from pillow_heif import register_heif_opener

    Image.init()
    register_heif_opener()
    return ("AVIF", "HEIF")


def _why_unidentified(data: bytes) -> str:
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not an image (run `git lfs pull`)"
    if is_dicom(data):
        return "a damaged DICOM file, or one given to a run from before DICOM was read (extract and train again)"
    if data[:100].lstrip().startswith(b"<"):
        return "a web page or SVG, not an image"
    return "not an image in a known format, or its header is damaged"


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    """Return the transpose that the EXIF orientation asks for. TIFF and HEIC decoders apply and clear it themselves."""
    with suppress(Exception):  # damaged metadata does not spoil sound pixels
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := srgb_transform(profile, image.mode)):
        image = transform.apply(image)
    elif image.mode == "CMYK":
        image = image.convert("RGB")
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


@lru_cache(maxsize=16)
def srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The transform from an embedded colour profile, or None if that is sRGB already, damaged or for another mode."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
        # A profile's name is unreliable: Pixel phones call their wide gamut "sRGB EOTF with DCI-P3 Color Gamut".
        if mode != "RGB" or np.abs(np.asarray(transform.apply(Image.fromarray(_SWATCHES)), int) - _SWATCHES).max() > 2:
            return transform
    return None


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a deep grey image by the range of its type, for the caches and runs that have no recorded pixel range."""
    stored, tags = np.asarray(image), getattr(image, "tag_v2", {})
    values = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0, neginf=0)
    bits = tags.get(ExifTags.Base.BitsPerSample, (32 if image.mode == "F" else 16,))[0]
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
    if "transparency" in image.info:
        grey[stored == image.info["transparency"]] = 255
    return Image.fromarray(grey)
