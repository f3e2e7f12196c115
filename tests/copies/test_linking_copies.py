import numpy as np

from featcache.data.copies.clustering import linked


def chain(*distances, count=200):
    """The groups of images that are linked in a line."""
    rows = np.arange(len(distances) + 1)
    return linked(count, rows[:-1], rows[1:], np.array(distances))[rows].tolist()


def test_a_loose_pair_is_a_group_only_if_nothing_else_is_nearly_as_close():
    assert chain(0.2, 0.5) == [0, 0, 2]
    assert chain(0.2, 0.25, 0.3, 0.4) == [0, 1, 2, 3, 4]
    assert chain(0.4) == [0, 1]


def test_copies_among_look_alikes_keep_to_themselves():
    assert chain(*[0.05, 0.15] * 49, 0.05) == np.arange(0, 100, 2).repeat(2).tolist()


def test_a_large_cluster_must_be_tighter_than_a_small_one():
    assert len(set(chain(*[0.2] * 5))) == 1
    assert len(set(chain(*[0.2] * 49))) == 50
    assert len(set(chain(*[0.08] * 49))) == 1


def test_no_group_has_over_64_images_or_half_of_the_set():
    assert np.unique(chain(*[0.01] * 149), return_counts=True)[1].tolist() == [64, 64, 22]
    assert np.unique(chain(*[0.01] * 39, count=40), return_counts=True)[1].tolist() == [20, 20]


def test_short_links_within_bursts_do_not_hide_long_links_between_them():
    assert chain(*[0.02, 0.02, 0.02, 0.18] * 9, 0.02, 0.02, 0.02) == np.arange(0, 40, 4).repeat(4).tolist()
    assert len(set(chain(*[0.02] * 38, 0.18))) == 1
