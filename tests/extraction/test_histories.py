"""Whatever happened to the files and to earlier runs, the features equal those of a fresh extraction."""

import functools
import itertools
import shutil
from contextlib import suppress

import pandas as pd
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from featcache import encoders, open_cache
from featcache.extraction import encoding, scanning
from featcache.store import writer
from featcache.store.reclaiming import reclaim

rows, pictures = st.integers(0, 99), st.integers(0, 30)


def test_any_history(album, tiny_timm, assert_fresh, monkeypatch):
    monkeypatch.setattr(encoders, "load_backbone", functools.cache(encoders.load_backbone))
    engine = encoding.ImageEngine([encoders.load_backbone(tiny_timm)], encoding.choose_device("cpu")[0], exact=True)
    monkeypatch.setattr(encoding, "ImageEngine", lambda *args, **options: engine)
    monkeypatch.setattr(writer, "PUBLISH_SECONDS", 0)
    monkeypatch.setattr(scanning, "SETTLED_NS", 20_000_000)  # so that histories have trusted and untrusted stamps
    names = (f"new {number}.bmp" for number in itertools.count())

    class History(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            shutil.rmtree(album.cache, ignore_errors=True)
            self.files = []
            for picture in range(6):
                self.add(picture)

        def file(self, row):
            return album.folder / self.files[row % len(self.files)]

        def extract(self):
            album.table = pd.DataFrame({"image": self.files})
            return album.extract(tiny_timm, precision="fp32", replace=len(self.files) % 5 == 0)

        @rule(picture=pictures)
        def add(self, picture):
            self.files.append(next(names))
            self.file(-1).write_bytes(album.picture(picture))

        @rule(row=rows, picture=pictures)
        def edit(self, row, picture):
            self.file(row).write_bytes(album.picture(picture))

        @rule(row=rows)
        def rename(self, row):
            self.files[row % len(self.files)] = self.file(row).rename(album.folder / next(names)).name

        @rule(row=rows)
        def swap_names(self, row):
            aside = self.file(row).rename(album.folder / "aside")
            self.file(row + 1).rename(self.file(row))
            aside.rename(self.file(row + 1))

        @precondition(lambda self: len(self.files) > 4)
        @rule(row=rows)
        def remove(self, row):
            self.file(row).unlink()
            del self.files[row % len(self.files)]

        @rule(step=st.integers(0, 2))
        def interrupt(self, step):
            steps, published = itertools.count(), writer.Shard.write

            def write(*args):
                shard = published(*args)
                if next(steps) == step:
                    raise KeyboardInterrupt
                return shard

            with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
                patch.setattr(writer.Shard, "write", write)
                self.extract()

        @precondition(lambda self: (album.cache / "index.h5").exists())
        @rule()
        def collect(self):
            before = open_cache(album.cache).features()
            reclaim(album.cache)
            assert (open_cache(album.cache).features() == before).all()

        @rule()
        def finish(self):
            assert self.extract().table["image"].tolist() == self.files
            assert_fresh(open_cache(album.cache), tiny_timm)

        def teardown(self):
            self.finish()

    options = settings(
        max_examples=8, stateful_step_count=15, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(seed(20)(History), settings=options)
