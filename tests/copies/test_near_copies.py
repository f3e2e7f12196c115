import numpy as np

from featcache.copies import find_copies, thumbnail


def test_a_darker_copy_joins_its_original():
    first, second = np.random.default_rng(0).integers(0, 256, (2, 40, 50, 3), dtype=np.uint8)
    groups = find_copies(np.stack([thumbnail(pixels) for pixels in (first, second, first // 2)]))
    assert groups[0] == groups[2] != groups[1]
