import zipfile
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest

from featcache.data.copies import THUMBNAIL_BYTES, find_copies

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def bursts_of(*lengths):
    """The groups that consecutive bursts should get."""
    return np.repeat(np.cumsum((0, *lengths[:-1])), lengths).tolist()


@pytest.mark.parametrize("count", [0, 1, 2, 3000])
def test_blank_images_stay_apart(count):
    groups = find_copies(np.full((count, THUMBNAIL_BYTES), 128, np.uint8))
    assert groups.dtype == np.int64
    assert groups.tolist() == list(range(count))


def test_two_images_are_enough(made, rng):
    image, other = made.texture(rng), made.texture(rng)
    assert find_copies(made.thumbnails_of([image, made.burst_frame(image, rng)])).tolist() == [0, 0]
    assert find_copies(made.thumbnails_of([image, other])).tolist() == [0, 1]


def test_every_kind_of_copy_joins_its_original_and_no_other(made, rng):
    edits = [*made.EDITS.values()] * 4
    originals = [made.texture(rng, 160, 120) for _ in edits]
    images = originals + [edit(image, rng) for edit, image in zip(edits, originals, strict=True)]
    # The noise makes the index large enough to have several cells.
    images += [made.LOOK_ALIKES["Noise"](rng) for _ in range(1500)]
    expected = [*range(len(edits))] * 2 + [*range(2 * len(edits), len(images))]
    assert find_copies(made.thumbnails_of(images)).tolist() == expected


@pytest.mark.parametrize("side", [32, 128])
def test_bursts_of_any_length_are_whole(made, rng, side):
    lengths = 2, 50, 1, 3, 50, 12
    frames = [frame for length in lengths for frame in made.burst(made.texture(rng), rng, length)]
    assert find_copies(made.thumbnails_of(frame.resize((side, side)) for frame in frames)).tolist() == bursts_of(
        *lengths
    )


def test_copies_of_a_copy_join_the_copies_of_its_original(made, rng):
    """Each image's nearest candidates all come from its own half of the group."""
    images = [made.texture(rng) for _ in range(3)]
    halves = [half for image in images for half in (image, made.cropped(image, rng, 0.12))]
    copies = (made.compressed(half, quality) for half in halves for quality in range(80, 92))
    assert find_copies(made.thumbnails_of(copies)).tolist() == bursts_of(24, 24, 24)


def test_bursts_before_one_fixed_camera_are_told_apart(made, rng):
    frames = [made.burst_frame(scene, rng) for scene in [made.camera_trap(rng) for _ in range(40)] for _ in range(3)]
    groups = find_copies(made.thumbnails_of(frames)).reshape(40, 3)
    assert (groups == groups[:, :1]).all(1).sum() >= 39
    assert len(set(groups[:, 0])) >= 37


def test_look_alikes_are_not_merged_into_classes(made, rng):
    for name, draw in made.LOOK_ALIKES.items():
        sizes = np.bincount(find_copies(made.thumbnails_of(draw(rng) for _ in range(150))))
        assert sizes.max() <= 8, name
        assert np.count_nonzero(sizes) >= 120, name


def test_a_slow_pan_is_cut_into_long_pieces(made, rng):
    groups = find_copies(made.thumbnails_of(made.pan(rng, 300)))
    assert np.bincount(groups).max() <= 64
    assert np.count_nonzero(np.diff(groups)) < 20


def test_emoji_faces_and_flags_stay_apart_and_the_answer_repeats(made):
    with files("featcache").joinpath("emoji.zip").open("rb") as file, zipfile.ZipFile(file) as archive:
        table = pd.read_csv(archive.open("table.csv"))
        table = table[table.label.str.contains("^face|flag")]
        thumbnails = made.thumbnails_of(made.opened(map(archive.open, table.image)))
    groups = find_copies(thumbnails)
    assert np.bincount(groups).max() <= 6
    assert len(set(groups)) > 0.85 * len(table)
    assert np.array_equal(groups, find_copies(thumbnails))
