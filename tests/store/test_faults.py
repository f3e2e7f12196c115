"""Every fault ends in right data or a clear error, and the next run repairs what it can."""

import errno
import itertools
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from featcache import FeatcacheError, open_cache
from featcache.progress import Progress
from featcache.store.reclaiming import reclaim
from featcache.store.writer import writing


def watch(patch, act):
    """Call `act` before each step that changes the disk: flushing, renaming and deleting."""

    def watched(name, call):
        def step(target, *args, **options):
            if name != "unlink" or (Path(target).exists() and Path(target).parent.name != "locks"):
                act(name)
            return call(target, *args, **options)

        return step

    for name in ("fsync", "replace", "unlink"):
        patch.setattr(os, name, watched(name, getattr(os, name)))


def rows_are_right(path, vectors, counts):
    features = open_cache(path).features()
    assert len(features) in counts
    assert_array_equal(features, vectors[: len(features)])


def test_a_kill_before_any_step_of_publishing_or_merging_loses_nothing(imported, cache, small_shards, monkeypatch):
    imported(20)
    moments = []
    with monkeypatch.context() as patch:  # a killed process leaves the folder exactly as it is at that moment
        watch(patch, lambda step: moments.append(shutil.copytree(cache, cache.with_name(f"{len(moments)}-{step}"))))
        vectors = imported(50)
    assert {moment.name.partition("-")[2] for moment in moments} == {"fsync", "replace", "unlink"}
    assert {len(open_cache(moment).table) for moment in moments} == {20, 50}

    for moment in moments:
        rows_are_right(moment, vectors, (20, 50))
        shutil.rmtree(cache)
        moment.rename(cache)
        imported(50)
        rows_are_right(cache, vectors, (50,))
        assert len(list((cache / "shards").iterdir())) == 1
        assert not list(cache.glob("*tmp"))


def test_a_kill_before_any_step_of_reclaiming_loses_nothing(imported, cache, monkeypatch):
    imported(50)
    vectors, moments = imported(30), []
    with monkeypatch.context() as patch:
        watch(patch, lambda step: moments.append(shutil.copytree(cache, cache.with_name(str(len(moments))))))
        assert reclaim(cache) > 0
    for moment in moments:
        rows_are_right(moment, vectors, (30,))
        reclaim(moment)
        assert [path.name for path in (moment / "shards").iterdir()] == list(open_cache(cache).index.manifest.shards)


@pytest.mark.parametrize(
    ("fault", "seen"),
    [(OSError(errno.ENOSPC, "No space left on device"), FeatcacheError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_full_disk_or_ctrl_c_at_any_step(imported, cache, small_shards, monkeypatch, fault, seen):
    vectors, stopped = imported(30), 0
    for step in itertools.count():
        shutil.rmtree(cache)
        imported(20)
        steps = itertools.count()

        def fail(_, steps=steps, step=step):
            if next(steps) == step:
                raise fault

        with monkeypatch.context() as patch:
            watch(patch, fail)
            try:
                imported(30)
            except seen:
                stopped += 1
        rows_are_right(cache, vectors, (20, 30))
        imported(30)
        rows_are_right(cache, vectors, (30,))
        if next(steps) <= step:
            break
    assert stopped >= 8


def test_a_reader_at_any_step_of_a_write_gets_its_own_rows(imported, cache, small_shards, monkeypatch):
    imported(20)
    unread, warm, seen = open_cache(cache), open_cache(cache), []
    with monkeypatch.context() as patch:
        watch(patch, lambda step: seen.extend([warm.features(), open_cache(cache).features()]))
        vectors = imported(50)
    for features in [*seen, unread.features(), warm.features()]:
        assert_array_equal(features, vectors[: len(features)])
    assert len(warm.features()) == len(unread.features()) == 20


def test_a_reader_whose_rows_were_reclaimed_gets_an_error(imported, cache):
    imported(50)
    reader = open_cache(cache)
    imported(30)
    reclaim(cache)
    with pytest.raises(FeatcacheError, match="lacks the vectors"):
        reader.features()


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "flipped in the values": lambda path: flip(path, -3),
    "flipped in HDF5's own header": lambda path: flip(path, 530),
    "flipped in the checksum": lambda path: flip(path, 20),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["shards/*", "index.h5"])
def test_damage_is_an_error_that_the_next_run_repairs(imported, cache, pattern, damage):
    vectors = imported(30)
    DAMAGE[damage](next(cache.glob(pattern)))
    with pytest.raises(FeatcacheError, match="featcache extract"):
        open_cache(cache).features()
    with pytest.raises(FeatcacheError):
        reclaim(cache)
    imported(30)
    assert_array_equal(open_cache(cache).features(), vectors)


def test_damage_after_the_first_read_is_noticed(imported, cache):
    imported(30)
    opened, shard = open_cache(cache), next(cache.glob("shards/*"))
    opened.features()
    flip(shard, -3)
    os.utime(shard, (1, 1))
    with pytest.raises(FeatcacheError, match="checksum"):
        opened.features()


def test_a_second_writer_waits_for_the_first(imported, cache):
    vectors = imported(40)
    imported(20)
    with writing(cache, Progress()):
        second = threading.Thread(target=imported, args=(40,))
        second.start()
        second.join(0.3)
        assert second.is_alive()
        rows_are_right(cache, vectors, (20,))
    second.join()
    rows_are_right(cache, vectors, (40,))


def test_a_read_only_cache_reads_and_refuses_writes(imported, cache, contents, monkeypatch):
    vectors = imported(20)
    before, real_open = contents(cache), Path.open

    def read_only(path, mode="r", *args, **options):  # permissions would not stop a test that runs as root
        if mode != "rb":
            raise OSError(errno.EROFS, "Read-only file system")
        return real_open(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", read_only)
    assert_array_equal(open_cache(cache).features(), vectors)
    with pytest.raises(FeatcacheError, match=r"cannot be written \(Read-only"):
        imported(30)
    assert contents(cache) == before


def test_a_newer_format_is_neither_read_nor_repaired(imported, cache, contents):
    imported(20)
    (cache / "featcache.json").write_text('{"format": 99}')
    before = contents(cache)
    for action in (lambda: open_cache(cache), lambda: imported(30), lambda: reclaim(cache)):
        with pytest.raises(FeatcacheError, match=r"format 99.*upgrade"):
            action()
    assert contents(cache) == before


def test_too_little_room_is_refused_before_writing(imported, cache, contents, monkeypatch):
    imported(20)
    before = contents(cache)
    nearly_full = shutil.disk_usage(cache)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nearly_full)
    with pytest.raises(FeatcacheError, match="make room"):
        imported(30)
    assert contents(cache) == before


def test_a_folder_of_other_things_is_left_alone(imported, cache):
    cache.mkdir()
    np.save(cache / "thesis.npy", [1])
    with pytest.raises(FeatcacheError, match="is not a cache"):
        imported(20)
    assert [path.name for path in cache.iterdir()] == ["thesis.npy"]
