"""A backbone's features in one cache are all int8, or none are."""

import numpy as np
import pytest

from featcache import open_cache
from featcache.encoders.names import LEARNED, learned_images
from featcache.errors import FeatcacheError
from featcache.store.shards import Shard


def precisions(cache):
    shelf = cache.encoder(cache.backbones[0]).shelf("vectors")
    return {Shard.open(cache.path / "shards" / name).precision for name in cache.index.manifest.shards_of(shelf)}


@pytest.mark.parametrize("named", [False, True])
def test_a_cache_stays_in_int8_until_fp32_is_asked_for(album, tiny_hf_clip, assert_fresh, tmp_path, named):
    names = [tiny_hf_clip] * named
    first = album.extract(tiny_hf_clip, precision="int8")
    before, source = first.features(), first.encoder("tiny_hf_clip").source
    album.add(3)
    extended = album.extract(*names)
    assert len(album.encoded) == 3
    assert precisions(extended) == {"int8"}
    np.testing.assert_array_equal(extended.features()[:12], before)
    # As `predict` does it: from the recorded source alone.
    again = album.extract(source, cache=tmp_path / "again")
    np.testing.assert_array_equal(again.features(), extended.features())
    assert again.encoder("tiny_hf_clip").identity == first.encoder("tiny_hf_clip").identity

    album.extract(*names, precision="int8")
    assert album.said("Nothing to compute")
    exact = album.extract(*names, precision="fp32")
    assert len(album.encoded) == 15
    assert album.said("The precision of tiny_hf_clip changed")
    assert (precisions(exact), exact.encoder("tiny_hf_clip").source) == ({"fp32"}, tiny_hf_clip)
    assert_fresh(exact, tiny_hf_clip)


def test_float_features_are_neither_mixed_with_int8_nor_lost_to_it(album, tiny_hf_vit):
    before = album.extract(tiny_hf_vit).fingerprint()
    album.add(2)
    for names, precision in [([], "int8"), ([tiny_hf_vit], "int8"), ([f"int8:{tiny_hf_vit}"], "auto")]:
        with pytest.raises(FeatcacheError, match="never mixed with int8"):
            album.extract(*names, precision=precision)
    assert open_cache(album.cache).fingerprint() == before


def test_backbones_of_one_cache_each_keep_their_own_precision(album, tiny_timm, tiny_hf_vit):
    album.extract(tiny_timm)
    album.add(2)
    cache = album.extract(tiny_hf_vit, precision="int8")
    assert [cache.encoder(name).source for name in cache.backbones] == [tiny_timm, f"int8:{tiny_hf_vit}"]
    assert "int8" not in precisions(cache)


def test_int8_does_not_hide_what_a_backbone_was_tuned_on(tmp_path):
    (tmp_path / LEARNED).write_text("a\nb")
    assert learned_images(f"int8:{tmp_path}") == {"a", "b"}
