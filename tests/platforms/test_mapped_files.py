"""Windows can neither delete nor rename a file that is mapped or open, nor a folder that holds one.

Here Linux is made as strict, from what the kernel says that this process holds.
"""

import errno
import gc
import os
import re
from contextlib import suppress
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import featcache
from featcache.store.reclaiming import reclaim

MAPS = Path("/proc/self/maps")
pytestmark = pytest.mark.skipif(not MAPS.exists(), reason="asks Linux which files are mapped")


def files_in_use():
    files = set(re.findall(r" (/.*)", MAPS.read_text()))
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            files.add(str(descriptor.readlink()))
    return files


@pytest.fixture(autouse=True)
def like_windows(monkeypatch):
    """The collector is off, as a program cannot count on it to have let go of a file."""

    def strict(call):
        def checked(*paths, dir_fd=None):
            home = Path() if dir_fd is None else Path(f"/proc/self/fd/{dir_fd}")
            for path in ((home / path).resolve() for path in paths):
                locks = path.suffix in (".lock", ".claim")  # filelock has other code for Windows
                if not locks and any(f"{file}/".startswith(f"{path}/") for file in files_in_use()):
                    raise PermissionError(errno.EACCES, "Access is denied", str(path))
            return call(*paths, **{} if dir_fd is None else {"dir_fd": dir_fd})

        return checked

    for name in ("unlink", "rename", "replace"):
        monkeypatch.setattr(os, name, strict(getattr(os, name)))
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("damage", ["flipped", "renamed"])
def test_a_damaged_shard_is_repaired(imported, damage):
    vectors = imported(20)
    (shard,) = Path("cache/shards").iterdir()
    if damage == "flipped":
        shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    else:
        shard.rename(shard.with_name(f"{shard.name.partition('.')[0]}.{'0' * 32}.h5"))
    imported(20)
    assert_array_equal(featcache.open_cache("cache").features(), vectors)
    assert list(Path("cache/shards").iterdir()) == [shard]


def test_shards_are_merged_and_reclaimed_beside_an_open_cache(imported, monkeypatch):
    monkeypatch.setattr("featcache.extraction.importing.SHARD_BYTES", 480)
    vectors = imported(50)
    features = featcache.open_cache("cache").features(dtype=None)
    imported(20)
    assert reclaim("cache") > 0
    assert len(list(Path("cache/shards").iterdir())) == 1
    assert_array_equal(features, vectors)


@pytest.mark.parametrize("options", [{}, {"head": "linear", "unfreeze": "all"}], ids=["adapters", "all"])
def test_a_fine_tuned_run_gets_its_name(photos, tiny_hf_clip, tmp_path, options):
    cache = featcache.extract(photos, tmp_path / "cache", backbones=tiny_hf_clip, precision="fp32")
    featcache.finetune(cache, settings={"epochs": 1}, out=tmp_path / "run", **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "run"]
    assert len(featcache.load_model(tmp_path / "run", "auto-tuned").predict(photos["image"][0])) == 1
