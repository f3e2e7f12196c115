import numpy as np
import pytest
from numpy.testing import assert_array_equal

from featcache.store import merging
from featcache.store.shards import Shard, Shelf, narrowed, offsets_of, text_keys, widened

SHELF = "tokens-0123456789abcdef"


def write(folder, precision, items, dtype=np.float16):
    values = np.concatenate([np.array(item, dtype)[:, None] for item in items.values()])
    offsets = offsets_of([len(item) for item in items.values()])
    return Shard.write(folder, SHELF, precision, text_keys(items), offsets, values)


def read(shelf, names):
    values, offsets = shelf.read(shelf.find(text_keys(names)))
    return [item[:, 0].tolist() for item in np.split(values, offsets[1:-1])]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([1, -6e4], np.float16), ([0, 0], np.float16), ([1, 7e4], np.float32), ([-7e4], np.float32), ([1e-7], np.float32)],
)
def test_float16_only_where_values_fit(values, dtype):
    assert narrowed(np.array(values, np.float32)).dtype == dtype


def test_every_float16_widens_to_the_bits_that_numpy_gives():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(-1, 64)[:, ::2]
    assert widened(halves).tobytes() == halves.astype(np.float32).tobytes()


def test_items_of_any_length_are_joined_by_key(tmp_path):
    shards = [write(tmp_path, "bf16", {"a": [1, 2], "b": [3]}), write(tmp_path, "bf16", {"c": [7e4]}, np.float32)]
    assert read(Shelf(shards), "cabca") == [[7e4], [1, 2], [3], [7e4], [1, 2]]
    assert read(Shelf(shards), "bcb") == [[3], [7e4], [3]]
    assert_array_equal(Shelf(shards).lacks(text_keys("az")), [False, True])


def test_exact_items_win_before_and_after_a_merge(tmp_path):
    rough = [write(tmp_path, "bf16", {"a": [1], "b": [2]}), write(tmp_path, "bf16", {"c": [3], "b": [2]})]
    shelf = Shelf([*rough, write(tmp_path, "fp32", {"a": [1.5]})])
    assert read(shelf, "abc") == [[1.5], [2], [3]]
    merged = Shelf(Shard.open(tmp_path / name) for name in merging.merge(shelf, ()))
    assert read(merged, "abc") == [[1.5], [2], [3]]
    assert len(merged.keys) == 3
    assert_array_equal(merged.lacks(text_keys("abc"), exact=True), [False, True, True])


def test_merging_makes_full_shards_and_then_leaves_them_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "SHARD_BYTES", 100_000)
    shelf = Shelf(write(tmp_path, "bf16", {str(i): [i] * 5000}) for i in range(20))
    names = merging.merge(shelf, ())
    assert 1 < len(names) < 8
    assert names == {path.name for path in tmp_path.iterdir()}
    merged = Shelf(map(Shard.open, tmp_path.iterdir()))
    assert read(merged, map(str, range(20))) == [[i] * 5000 for i in range(20)]
    assert {shard.path.name for shard in merged.shards if shard.size >= 50_000} <= merging.merge(merged, names)
