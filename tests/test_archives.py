import io
import random
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featcache import FeatcacheError
from featcache.data import archives

CONTENTS = [random.Random(number).randbytes(2000 + number) for number in range(60)]


def pack(path, contents=CONTENTS):
    """Write an archive of the kind that the suffix names, and return the paths of its members."""
    names = [f"image/{number}" for number in range(len(contents))]
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"image": [{"bytes": c, "path": "x"} for c in contents]}), path, row_group_size=25)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in zip(names, contents, strict=True):
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
            for name, content in zip(names, contents, strict=True):
                entry = tarfile.TarInfo(f"./{name}")
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return [path / name for name in names]


kinds = pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.parquet"])


@pytest.mark.parametrize("size", [0, 100, 2**18, 18 * 2**18])
def test_a_plain_file_is_read_whole(tmp_path, size):
    (tmp_path / "file").write_bytes(content := random.Random(0).randbytes(size))
    assert archives.read_file(tmp_path / "file") == content


@kinds
def test_threads_read_members_in_any_order_with_bounded_memory(tmp_path, name, monkeypatch):
    monkeypatch.setattr(archives, "_BLOCK_BYTES", 8000)
    monkeypatch.setattr(archives, "HELD_BYTES", 20_000)
    paths, order = pack(tmp_path / name), [*range(60), *random.Random(0).choices(range(60), k=200)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(archives.read_file, [paths[at] for at in order])) == [CONTENTS[at] for at in order]
    assert name != "a.parquet" or sum(block.nbytes for block in archives._Parquet._blocks.values()) <= 20_000
    assert [path.name for path in tmp_path.iterdir()] == [name]


@kinds
def test_a_rewritten_archive_is_read_afresh(tmp_path, name):
    first, second, *_ = pack(tmp_path / name)
    before = archives.read_file(first), archives.file_status(first)
    pack(tmp_path / name, [b"new"])
    assert (before[0], archives.read_file(first)) == (CONTENTS[0], b"new")
    assert archives.file_status(first) != before[1]
    assert (archives.is_file(first), archives.is_file(second)) == (True, False)
    with pytest.raises(FileNotFoundError):
        archives.read_file(second)


@kinds
def test_limits(tmp_path, name, monkeypatch):
    monkeypatch.setattr(archives, "MAX_MEMBER_BYTES", 1000)
    with pytest.raises(OSError, match="over the limit"):
        archives.read_file(pack(tmp_path / name)[0])
    monkeypatch.setattr(archives, "MAX_MEMBERS", 50)
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 10)  # so that it writes the end record of a large zip
    with pytest.raises(FeatcacheError, match="limit of 50 files"):
        archives.read_file(pack(tmp_path / f"many-{name}")[0])


def test_a_zip_bomb_and_a_compressed_tar_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "HARMLESS_BYTES", 10**5)
    with pytest.raises(FeatcacheError, match="100 times its size"):
        archives.read_file(pack(tmp_path / "a.zip", [bytes(10**6)])[0])
    with pytest.raises(FeatcacheError, match=r"compressed tar.*plain \.tar"):
        archives.read_file(pack(tmp_path / "a.tar.gz")[0])


@kinds
def test_a_cut_archive_is_refused(tmp_path, name):
    first = pack(path := tmp_path / name)[0]
    path.write_bytes(path.read_bytes()[:50_000])
    with pytest.raises(FeatcacheError, match="is not a readable"):
        archives.read_file(first)


def test_a_damaged_member_costs_only_itself(tmp_path):
    paths = pack(path := tmp_path / "a.zip")
    content = path.read_bytes()
    path.write_bytes(content[:500] + bytes(10) + content[510:])
    with pytest.raises(OSError, match="cannot be unpacked"):
        archives.read_file(paths[0])
    assert archives.read_file(paths[1]) == CONTENTS[1]
