from io import BytesIO

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from featcache.data.images import BadImage, open_image
from featcache.data.images.ranges import extent_of, parse_range, range_of, spelled
from featcache.data.images.samples import Samples, depth_of, read_samples
from featcache.errors import FeatcacheError

Y, X = np.mgrid[:48, :64]
RGB = np.dstack([X * 4, Y * 5, (X + Y) * 2]).astype(np.uint8)
PLANES, TWELVE, RAMP = RGB.transpose(2, 0, 1), RGB.astype(np.uint16) * 16, (X + 64 * Y) / (48 * 64 - 1)


def tiff(values, **options):
    tifffile.imwrite(file := BytesIO(), values, **options)
    return file.getvalue()


def dicom(values, colours="MONOCHROME2", **tags):
    scan = pydicom.Dataset()
    scan.SOPClassUID, scan.SOPInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    scan.set_pixel_data(values, colours, 8 * values.itemsize)
    scan.update(tags)
    scan.save_as(file := BytesIO(), enforce_file_format=True)
    return file.getvalue()


def shown(data, span=(0, 4080)):
    return np.asarray(open_image(data, None, span))


def found(*images):
    return range_of([extent_of(Samples(np.atleast_3d(image))) for image in images])[0]


COLOUR = {
    "png": imagecodecs.png_encode(TWELVE),
    "interleaved": tiff(TWELVE, photometric="rgb"),
    "lzw, big-endian": tiff(TWELVE, photometric="rgb", compression="lzw", byteorder=">"),
    "planar": tiff(TWELVE.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    "float": tiff(TWELVE.astype(np.float32), photometric="rgb"),
    "signed": tiff(TWELVE.astype(np.int32), photometric="rgb"),
    "rgb and infrared": tiff(np.dstack([TWELVE, 0 * X]).astype(np.uint16), photometric="rgb", extrasamples=[0]),
    "opaque": tiff(np.dstack([TWELVE, 0 * X + 4080]).astype(np.uint16), photometric="rgb", extrasamples=[2]),
    "turned": tiff(TWELVE[::-1, ::-1], photometric="rgb", extratags=[(274, "H", 1, 3)]),
    "three bands": tiff(PLANES, photometric="minisblack", planarconfig="separate"),
    "imagej": tiff(PLANES, imagej=True, metadata={"axes": "CYX"}),
    "imagej stack": tiff(np.stack([PLANES, 0 * PLANES]) * np.uint16(16), imagej=True, metadata={"axes": "ZCYX"}),
    "ome": tiff(PLANES, ome=True, photometric="minisblack", metadata={"axes": "CYX"}),
    "dicom": dicom(RGB, "RGB"),
}


@pytest.mark.parametrize("form", COLOUR)
def test_colour_is_read_whole(form):
    assert depth_of(COLOUR[form])
    np.testing.assert_array_equal(shown(COLOUR[form]), RGB)


@pytest.mark.parametrize("form", COLOUR)
def test_a_cut_file_is_refused(form):
    with pytest.raises(BadImage):
        shown(COLOUR[form][: len(COLOUR[form]) // 2])


@pytest.mark.parametrize("format", ["PNG", "TIFF", "JPEG", "PPM", "JPEG2000"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_ordinary_images_need_no_range(format, mode):
    Image.fromarray(RGB).convert(mode).save(file := BytesIO(), format)
    assert depth_of(file.getvalue()) == ""


@pytest.mark.parametrize(
    ("shape", "options", "count"),
    [
        ((48, 64, 13), {"photometric": "minisblack", "planarconfig": "contig"}, 13),
        ((48, 64, 13), {}, 13),
        ((2, 48, 64), {"imagej": True, "metadata": {"axes": "CYX"}}, 2),
    ],
)
def test_other_numbers_of_channels_are_named(shape, options, count):
    with pytest.raises(BadImage, match=f"has {count} channels.*save one or three"):
        shown(tiff(np.ones(shape, np.uint16), **options))


def test_dicom_is_rescaled_and_inverted():
    grey = RGB[..., :1].repeat(3, 2)
    rescaled = dicom(TWELVE[..., 0] // 2, RescaleSlope=2, RescaleIntercept=-1000)
    np.testing.assert_array_equal(shown(rescaled, (-1000, 3080)), grey)
    np.testing.assert_array_equal(shown(dicom(TWELVE[..., 0], "MONOCHROME1")), 255 - grey)


@pytest.mark.parametrize(
    ("values", "span"),
    [
        *(((RAMP * (2**bits - 5)).astype(np.uint16), (0, 2**bits - 1)) for bits in (8, 10, 12, 14, 16)),
        *(((RAMP * 100).astype(np.uint16) * step, (0, 255 * step)) for step in (4, 64, 256, 257)),
        ((RAMP > 0.5).astype(np.uint16) * 65535, (0, 65535)),
        ((RAMP * 2000 + 29_000).astype(np.uint16), (29_000, 31_000)),
        ((RAMP * 2000 - 1000).astype(np.int16), (-1000, 1000)),
        (RAMP * 0.9, (0, 1)),
        (RAMP * 1.4, (0, 1.4)),
        (RAMP * 1.6, (0, 1.6)),
        (RAMP * 250.5, (0, 255)),
        (RAMP * -25, (-25, 0)),
        (RAMP * 2e-6, (0, 2e-6)),
    ],
)
def test_the_range_found(values, span):
    assert found(values) == found(values[:20], values) == found(values, values[:20]) == span
    assert parse_range(spelled(span)) == span


@pytest.mark.parametrize("fill", [np.nan, np.inf, -9999, -3.4e38, 65535])
def test_hot_pixels_and_missing_values_do_not_set_it(fill):
    values = (RAMP * 1000).round()
    values[5:7, 5:7], values[:, 20], values[:, 40:60] = 50_000, 30_000, fill
    assert found(values) == (0, 1023)


def test_noise_is_not_taken_for_hot_pixels():
    assert found(np.random.default_rng(0).integers(-500, 501, (64, 64))) == (-500, 500)


def test_a_declared_no_data_value_is_black_and_does_not_set_it():
    data = tiff(np.where(X < 20, 77, RAMP).astype(np.float32), extratags=[(42113, "s", 0, "77")])
    assert range_of([extent_of(read_samples(data))])[0] == (0, 1)
    assert not shown(data, (0, 1))[:, :20].any()


def test_one_odd_image_among_many_does_not_set_it_but_small_spots_do():
    assert found(*[(RAMP * 1000).round()] * 99, (RAMP * 60_000).round()) == (0, 1023)
    assert found((100 + 3900 * np.exp(-((X - 30) ** 2 + (Y - 20) ** 2) / 8)).round()) == (0, 4095)


@pytest.mark.parametrize("given", ["4095", "9,1", "a,b", "0,inf", (1, 2, 3), 5])
def test_a_wrong_range_is_refused(given):
    with pytest.raises(FeatcacheError, match="two increasing numbers"):
        parse_range(given)
