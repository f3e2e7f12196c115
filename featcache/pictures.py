"""Picture files, as cameras, scanners and editors save them, to upright 8-bit sRGB."""

from contextlib import suppress
from functools import cache, lru_cache
from io import BytesIO
from itertools import product

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

MAX_PIXELS = 180_000_000

# Pillow's own limit is below ours. It warns beyond this figure and refuses beyond twice as much.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

# Named, because Pillow would otherwise hand a PostScript file called x.jpg to Ghostscript.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "JPEG2000", "PSD", "ICO", "PCX", "QOI", "TGA")
_END_OF_JPEG = b"\xff\xd9"
_SWATCHES = np.array([list(product((64, 128, 192), repeat=3))], np.uint8)
_TOO_LARGE = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadPicture(Exception):
    """A file that gives no picture. The message is a short reason, fit to stand beside the file's name."""


def open_picture(data: bytes, at_least: int | None = None) -> Image.Image:
    """Decode the first frame of `data`, whatever its file was called, to an upright RGB picture laid on white.

    With `at_least`, a JPEG may be decoded at a half, quarter or eighth of its size, which is several times
    quicker, as long as both sides stay that long. Safe to call from several threads.
    """
    if not data:
        raise BadPicture("the file is empty")
    file = BytesIO(data)
    try:
        picture = Image.open(file, formats=_phone_formats() if data[4:8] == b"ftyp" else _FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise BadPicture(f"{picture.width:,} x {picture.height:,} pixels is {_TOO_LARGE}")
        if picture.format in ("JPEG", "MPO"):
            # An unfinished download is often padded with zeros, which decode without complaint.
            if data.endswith(b"\0\0") and data.find(_END_OF_JPEG, file.tell()) < 0:
                raise BadPicture("the file is cut short, and padded with zeros")
            if at_least:
                picture.draft(None, (at_least, at_least))
        picture.load()
        turn, rgb = upright_turn(picture), _to_rgb(picture)
        return rgb if turn is None else rgb.transpose(turn)
    except (BadPicture, ImportError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise BadPicture(f"the picture is {_TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        raise BadPicture(_what_else(data)) from error
    except Exception as error:  # decoders raise nearly every built-in type on damaged input
        raise BadPicture(f"the file is cut short or damaged ({' '.join(str(error).split())})") from error


@cache
def _phone_formats() -> tuple[str, ...]:
    """HEIC and AVIF, whose decoders load only when such a file turns up."""
    from pillow_heif import register_heif_opener

    Image.init()
    register_heif_opener()
    return ("AVIF", "HEIF")


def _what_else(data: bytes) -> str:
    if data.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not a picture (run `git lfs pull`)"
    if data[:100].lstrip().startswith(b"<"):
        return "a web page or SVG, not a picture"
    return "not a picture in a known format, or its header is damaged"


def upright_turn(picture: Image.Image) -> Image.Transpose | None:
    """What makes a loaded picture upright. TIFF and HEIC are turned by their decoders, which clear the tag."""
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
    """Deep grey scaled by its type's range, so that brightness stays comparable between pictures. Pillow clips it."""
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
