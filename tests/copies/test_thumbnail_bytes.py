import numpy as np
import pytest

from featcache.data.copies import THUMBNAIL_BYTES, thumbnail


@pytest.mark.parametrize("size", [(1, 1), (1, 700), (700, 1), (32, 32), (375, 500), (20_000, 3)])
def test_a_flat_image_of_any_size_keeps_its_grey_level_and_chroma(size):
    found = thumbnail(np.full((*size, 3), (255, 100, 20), np.uint8))
    assert (found.dtype, found.shape) == (np.uint8, (THUMBNAIL_BYTES,))
    grey = 0.299 * 255 + 0.587 * 100 + 0.114 * 20
    expected = np.repeat([grey, 128 + (20 - grey) / 1.772, 128 + (255 - grey) / 1.402], [1024, 64, 64])
    assert np.abs(found - expected).max() <= 1


def test_the_grey_levels_are_the_image_row_by_row():
    levels = np.add.outer(np.arange(320) * 0.5, np.arange(640) * 0.1)
    found = thumbnail(np.rint(levels).astype(np.uint8)[..., None].repeat(3, 2))[:1024].reshape(32, 32)
    assert np.abs(found - levels.reshape(32, 10, 32, 20).mean((1, 3))).max() < 1.5


def test_the_layout_in_memory_does_not_matter():
    pixels = np.random.default_rng(0).integers(0, 256, (300, 200, 4), dtype=np.uint8)
    for view in pixels[..., :3], pixels[::-1, ::2, 2::-1], pixels[..., :3].transpose(1, 0, 2):
        assert np.array_equal(thumbnail(view), thumbnail(view.copy()))
