"""A cache from someone else, with valid checksums, leads to nothing outside itself."""

import json
import shutil

import h5py
import numpy as np
import pytest
import xxhash

from featcache import FeatcacheError, open_cache
from featcache.store.reclaiming import reclaim


def reseal(path):
    """Give an edited file the checksum that docs/cache-format.md describes, and return it."""
    body = path.read_bytes()[512:]
    checksum = xxhash.xxh3_128_hexdigest(body)
    path.write_bytes(f"xxh3-128 {checksum}\n".encode().ljust(512, b"\0") + body)
    return checksum


def edit_index(cache, **changes):
    with h5py.File(cache / "index.h5", "r+") as file:
        meta = json.loads(file.pop("meta")[:].tobytes()) | changes
        file["meta"] = np.frombuffer(json.dumps(meta).encode(), np.uint8)
    reseal(cache / "index.h5")


def plain(file, values, outside):
    file["values"] = values


def external_link(file, values, outside):
    file["values"] = h5py.ExternalLink(str(outside), "values")


def external_storage(file, values, outside):
    file.create_dataset("values", values.shape, values.dtype, external=[(str(outside), 0, values.nbytes)])


def virtual(file, values, outside):
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    layout[:] = h5py.VirtualSource(str(outside.with_name("absent.h5")), "values", values.shape)
    file.create_virtual_dataset("values", layout)


def filtered(file, values, outside):
    file.create_dataset("values", data=values, compression="gzip")


def never_written(file, values, outside):
    file.create_dataset("values", values.shape, values.dtype)


def too_short(file, values, outside):
    file["values"] = values[:-1]


@pytest.mark.parametrize("store", [plain, external_link, external_storage, virtual, filtered, never_written, too_short])
def test_values_are_read_only_from_the_shard_itself(imported, cache, tmp_path, store):
    vectors, shard = imported(20), next(cache.glob("shards/*"))
    outside = shutil.copy(shard, tmp_path / "outside.h5")
    with h5py.File(shard, "r+") as file:
        store(file, file.pop("values")[:], outside)
    shard = shard.rename(shard.with_name(f"{shard.name.split('.')[0]}.{reseal(shard)}.h5"))
    edit_index(cache, shards=[shard.name])
    if store is plain:
        assert (open_cache(cache).features() == vectors).all()
    else:
        with pytest.raises(FeatcacheError, match="layout"):
            open_cache(cache).features()


def test_a_path_in_the_index_is_neither_read_nor_deleted(imported, cache, tmp_path):
    imported(20)
    shelf = next(cache.glob("shards/*")).name.split(".")[0]
    (cache / "shards" / shelf).mkdir()
    (tmp_path / "thesis.h5").write_text("mine")
    edit_index(cache, shards=[f"{shelf}/../../../thesis.h5"])
    with pytest.raises(FeatcacheError, match="layout"):
        open_cache(cache)
    imported(30)
    reclaim(cache)
    assert (tmp_path / "thesis.h5").read_text() == "mine"


@pytest.mark.parametrize("pattern", ["shards", "shards/*", "index.h5", "featcache.json", "locks", "locks/writer"])
def test_links_are_not_followed(imported, cache, tmp_path, contents, pattern):
    imported(20)
    (cache / "locks" / "writer").write_text("mine")
    inside, outside = next(cache.glob(pattern)), tmp_path / "outside"
    outside.mkdir()
    target = inside.rename(outside / "target")
    try:
        inside.symlink_to(target)
    except OSError:
        pytest.skip("this account may not make links")
    before = contents(outside)
    for action in (lambda: imported(30), lambda: reclaim(cache)):
        with pytest.raises(FeatcacheError, match="is a link"):
            action()
    assert contents(outside) == before
