import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageCms

from featcache.data.images import BadImage, open_image

Y, X = np.mgrid[:64, :96]
PIXELS = np.dstack([X * 2.6, Y * 4, (X + Y) * 1.5]).astype(np.uint8)
GREY = PIXELS[..., 0] // 2  # never white, so that stretching to the image's own range would show
PHOTO = Image.fromarray(PIXELS)


def saved(image, format, **options):
    if format == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    file = BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def assert_shows(data, expected, tolerance=0.0, pixel_range="plain"):
    image = open_image(data, None, pixel_range)
    assert image.mode == "RGB"
    assert np.asarray(image).shape[:2] == expected.shape[:2]
    assert np.abs(np.asarray(image, float) - np.atleast_3d(expected)).mean() <= tolerance


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_upright(format, orientation):
    turned = PIXELS.transpose(1, 0, 2)
    stored = [PIXELS, PIXELS[:, ::-1], PIXELS[::-1, ::-1], PIXELS[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_shows(saved(stored[orientation - 1], format, exif=exif.tobytes()), PIXELS, tolerance=3)


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_damaged_metadata_costs_nothing():
    assert_shows(saved(PHOTO, "PNG", exif=b"Exif\0\0garbage!", icc_profile=b"garbage"), PIXELS)


DEEP = GREY.astype(np.uint16) * 257


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (DEEP, "PNG"),
        (DEEP, "TIFF"),
        (DEEP, "PPM"),
        (DEEP, "JPEG2000"),
        (DEEP.astype(">u2"), "TIFF"),
        (DEEP.astype(np.int32), "TIFF"),
        (GREY.astype(np.float32) / 255, "TIFF"),
        (GREY.astype(np.float32), "TIFF"),
    ],
)
def test_deep_grey_is_scaled_by_its_range(values, format):
    assert_shows(saved(values, format), GREY)
    assert_shows(saved(values, format), GREY, pixel_range=None)


def test_with_no_recorded_range_the_type_gives_it():
    assert_shows(saved(GREY.astype(np.uint16), "PNG"), np.zeros_like(GREY), pixel_range=None)


def test_sixteen_bit_scans_signed_or_with_zero_as_white():
    for signed, unsigned in ((None, None), ((-32768, 32767), (0, 65535))):
        assert_shows(saved(DEEP ^ 0x8000, "TIFF", tiffinfo={339: 2}), GREY, pixel_range=signed)
        assert_shows(saved(~DEEP, "TIFF", tiffinfo={262: 0}), GREY, pixel_range=unsigned)


def test_transparency_is_laid_on_white():
    alpha = (Y * 4).astype(np.uint8)
    for pixels in (PIXELS, GREY[..., None]):
        assert_shows(saved(np.dstack([pixels, alpha]), "PNG"), 255 - (255 - pixels) * (alpha[..., None] / 255), 0.5)
    keyed = np.where(GREY == 0, 255, GREY)
    assert_shows(saved(Image.fromarray(GREY).convert("P"), "GIF", transparency=0), keyed)
    assert_shows(saved(GREY, "PNG", transparency=0), keyed)
    assert_shows(saved(DEEP, "PNG", transparency=0), keyed)
    assert_shows(saved(np.dstack([GREY] * 3), "PNG", transparency=(0, 0, 0)), keyed)


def test_other_modes():
    assert_shows(saved(PHOTO.convert("CMYK"), "JPEG", quality=95), PIXELS, 2)
    assert_shows(saved(PHOTO.convert("CMYK"), "TIFF"), PIXELS)
    assert_shows(saved(PHOTO.convert("LAB"), "TIFF"), PIXELS, 2)
    assert_shows(saved(GREY > 60, "TIFF", compression="group4"), (GREY > 60) * 255)


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert_shows(saved(PHOTO, "PNG", icc_profile=srgb), PIXELS)
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    assert_shows(saved(PHOTO, "PNG", icc_profile=swapped), PIXELS[..., ::-1], 0.5)


@pytest.mark.parametrize("format", ["GIF", "TIFF", "PNG", "WEBP", "MPO"])
def test_the_first_frame(format):
    first, second = Image.fromarray(GREY).convert("RGB"), Image.new("RGB", PHOTO.size, "red")
    assert_shows(saved(first, format, save_all=True, append_images=[second]), GREY, 2)


def test_only_jpeg_shrinks_and_never_below_what_was_asked():
    large = PHOTO.resize((960, 640))
    assert open_image(saved(large, "JPEG"), at_least=160).size == (240, 160)
    assert open_image(saved(large, "JPEG"), at_least=161).size == (480, 320)
    assert open_image(saved(large, "BMP"), at_least=160).size == (960, 640)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "HEIF", "AVIF"])
@pytest.mark.parametrize("at_least", [None, 16])
def test_a_file_cut_in_half_is_refused(format, at_least):
    data = saved(np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8), format)
    with pytest.raises(BadImage, match="damaged"):
        open_image(data[: len(data) // 2], at_least)


@pytest.mark.parametrize("progressive", [False, True])
def test_an_unfinished_download_padded_with_zeros_is_refused(progressive):
    data = saved(np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8), "JPEG", progressive=progressive)
    assert open_image(data + bytes(500)).size == (96, 64)
    with pytest.raises(BadImage, match="cut short"):
        open_image(data[: len(data) // 2].ljust(len(data) * 2, b"\0"))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
    ],
)
def test_what_is_no_image_says_what_it_is(data, reason):
    with pytest.raises(BadImage, match=reason):
        open_image(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("height", "reason"), [(9_000, "cut short"), (9_001, "180 meg"), (90_000, "180 meg")])
def test_the_limit_is_read_from_the_header(height, reason):
    data, header = saved(GREY > 60, "PNG"), b"IHDR" + struct.pack(">IIBBBBB", 20_000, height, 1, 0, 0, 0, 0)
    with pytest.raises(BadImage, match=reason):
        open_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:45])
