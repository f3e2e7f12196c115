"""Ranks are threads here: they meet only in the cache's folder, through locks that treat threads as processes."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from featcache import extract, open_cache
from featcache.extraction import extracting
from featcache.ranks import Share
from featcache.store import writer


class Died(BaseException):
    pass


@pytest.fixture
def launch(album, tiny_timm, monkeypatch):
    here = threading.local()
    monkeypatch.setattr(Share, "from_environment", lambda: here.share)
    monkeypatch.setattr(writer, "PUBLISH_SECONDS", 0)
    add, fill, one_at_a_time = writer.Writer.add, extracting._Extraction.fill, threading.Lock()

    def mortal_add(self, shelf, precision, keys, items):
        add(self, shelf, precision, keys, items)
        if not shelf.startswith("layers"):  # the last of a batch's shelves
            return
        here.stored += keys
        if here.dies:
            raise Died

    def fill_together(self, opened, share):
        if share.ranks > 1:
            here.all_started.wait()
        with one_at_a_time:  # engines set torch's threads, which ranks in one process would share
            fill(self, opened, share)

    monkeypatch.setattr(writer.Writer, "add", mortal_add)
    monkeypatch.setattr(extracting._Extraction, "fill", fill_together)

    def run(ranks, dying=()):
        """The keys that each rank stored."""
        barrier, stored = threading.Barrier(ranks, timeout=60), [[] for _ in range(ranks)]

        def rank(number):
            here.share, here.all_started = Share(number, ranks), barrier
            here.stored, here.dies = stored[number], number in dying
            try:
                extract(
                    album.table, album.cache, root=album.folder, backbones=tiny_timm, precision="fp32", device="cpu"
                )
            except Died:
                assert number in dying

        with ThreadPoolExecutor(ranks) as pool:
            list(pool.map(rank, range(ranks)))
        return stored

    return run


def assert_each_once(album, *stored):
    assert Counter(key for keys in stored for key in keys) == Counter(open_cache(album.cache).image_keys)


def test_five_rows_over_two_ranks(album, launch, tiny_timm, assert_fresh):
    album.table = album.table[:5]
    stored = launch(2)
    assert all(stored)
    assert_each_once(album, *stored)
    assert_fresh(open_cache(album.cache), tiny_timm)
    assert len(list(album.cache.glob("shards/vectors-*"))) == 1


def test_a_survivor_finishes_a_dead_ranks_share(album, launch, tiny_timm, assert_fresh):
    album.add(30)
    (album.folder / "3.bmp").write_bytes(b"not an image")
    assert_each_once(album, *launch(2, dying={0}))
    assert_fresh(open_cache(album.cache), tiny_timm)
    assert open_cache(album.cache).failures["image"].tolist() == ["3.bmp"]


def test_a_restart_with_another_number_of_ranks(album, launch, tiny_timm, assert_fresh):
    album.add(30)
    before = launch(2, dying={0, 1})
    assert not (album.cache / "index.h5").exists()
    assert_each_once(album, *before, *launch(3))
    assert_fresh(open_cache(album.cache), tiny_timm)


def test_ranks_come_from_torchruns_variables(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert Share.from_environment() == Share(2, 3)
