"""The bytes of a file, whether it lies in a folder or inside a zip, tar or Parquet file.

An archive counts as a folder: `photos.zip/cats/1.jpg` names a member. The members of a Parquet file are the cells of
its binary columns, named `COLUMN/ROW`. Nothing is unpacked, and every function is safe to call from several threads.

A fault of the whole archive is a `FeatcacheError`. A fault of one member is an `OSError`, as for any file.
"""

import errno
import lzma
import os
import posixpath
import re
import tarfile
import zipfile
import zlib
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from stat import S_ISREG
from threading import Lock
from typing import Any

import pyarrow as pa

from featcache.errors import FeatcacheError

MAX_MEMBERS = 2_000_000
MAX_MEMBER_BYTES = 500 * 10**6
MAX_GROWTH, HARMLESS_BYTES = 100, 10**9
"""An archive may unpack to this many times its size, or to this many bytes if that is more."""
HELD_BYTES = 128 * 10**6
"""The most bytes of decoded Parquet rows that are kept in memory, over all files."""

ZIP = (".zip",)
TAR = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst")
PARQUET = (".parquet", ".pq")

_BLOCK_BYTES = 8 * 10**6
_FIRST_READ = 1 << 18
_COMPRESSED = (b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_BOUNDARY = re.compile(rf"(?i)(?:{'|'.join(map(re.escape, ZIP + TAR + PARQUET))})(?=[/\\]|$)")
_opening = Lock()


def read_file(path: str | Path) -> bytes:
    """Return the content of a file or an archive member.

    This makes half as many system calls as `Path.read_bytes`. That matters with threads, as each call releases the GIL.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    except (FileNotFoundError, NotADirectoryError):
        if (found := _split_at_archive(path)) is None:
            raise
        try:
            return _opened(*found[:2]).read(found[2])
        except KeyError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path)) from None
    try:
        parts = [os.read(descriptor, _FIRST_READ)]
        while part := os.read(descriptor, 16 * len(parts[0])):
            parts.append(part)
    finally:
        os.close(descriptor)
    return b"".join(parts)


def file_status(path: str | Path) -> os.stat_result:
    """Return the status of the file, or of its archive. While the status is unchanged, so is the content."""
    try:
        return os.stat(path)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        if (found := _split_at_archive(path)) is None:
            raise
        return found[1]


def is_file(path: str | Path) -> bool:
    """Whether there is such a file or member."""
    if os.path.isfile(path):  # noqa: PTH113
        return True
    return (found := _split_at_archive(path)) is not None and found[2] in _opened(*found[:2])


def members(path: str | Path) -> list[str] | None:
    """List the files in a zip or tar file, or in a folder within one. Return None for any other path."""
    if (found := _split_at_archive(path)) is None or isinstance(archive := _opened(*found[:2]), _Parquet):
        return None
    if not found[2]:
        return list(archive)
    return [name.removeprefix(found[2] + "/") for name in archive if name.startswith(found[2] + "/")] or None


def parquet_metadata(path: Path) -> Any:
    """The footer of a Parquet file that holds images, once it is known to be within the limits."""
    archive = _opened(str(path), path.stat())
    assert isinstance(archive, _Parquet)
    return archive.metadata


def _split_at_archive(path: str | Path) -> tuple[str, os.stat_result, str] | None:
    """Split `path` into the archive that it leads into, that archive's status, and the member's name."""
    text = os.fspath(path)
    for boundary in _BOUNDARY.finditer(text):
        with suppress(OSError, ValueError):
            if S_ISREG((status := os.stat(text[: boundary.end()])).st_mode):  # noqa: PTH116
                return text[: boundary.end()], status, _member_name(text[boundary.end() :])
    return None


def _member_name(name: str) -> str:
    return posixpath.normpath("/" + name.replace("\\", "/").lstrip("/"))[1:]


def _opened(path: str, status: os.stat_result) -> "_Zip | _Tar | _Parquet":
    version = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    with _opening:  # so that threads do not each list the same archive
        return _open_zip(path, version) if path.lower().endswith(ZIP) else _open_shard(path, version)


@lru_cache(maxsize=32)  # each keeps its file open
def _open_zip(path: str, version: tuple[int, ...]) -> "_Zip":
    return _Zip(path)


@lru_cache(maxsize=4096)
def _open_shard(path: str, version: tuple[int, ...]) -> "_Tar | _Parquet":
    return _Parquet(path) if path.lower().endswith(PARQUET) else _Tar(path)


def _limit_count(path: str, count: int) -> None:
    if count > MAX_MEMBERS:
        raise FeatcacheError(f"{path} holds more than the limit of {MAX_MEMBERS:,} files; split it into several.")


def _limit_growth(path: str, unpacked: int) -> None:
    if unpacked > max(HARMLESS_BYTES, MAX_GROWTH * Path(path).stat().st_size):
        raise FeatcacheError(
            f"{path} would unpack to {unpacked / 1e9:,.1f} GB, which is over the limit of {MAX_GROWTH} times its size; "
            "if you trust it, unpack it and give the folder."
        )


def _limit_size(size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise OSError(errno.EFBIG, f"it is over the limit of {MAX_MEMBER_BYTES // 10**6} MB for a file in an archive")


def _unreadable(path: str, kind: str, error: object) -> FeatcacheError:
    return FeatcacheError(f"{path} is not a readable {kind} file ({error}); download or write it again.")


class _Zip(dict[str, zipfile.ZipInfo]):
    """An open zip file, as a mapping from each member's name to its entry."""

    def __init__(self, path: str) -> None:
        _limit_count(path, self._stated_count(path))
        try:
            self._file = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise _unreadable(path, "zip", error) from error
        entries = [entry for entry in self._file.infolist() if not entry.filename.endswith(("/", "\\"))]
        _limit_growth(path, sum(entry.file_size for entry in entries))
        if any(entry.flag_bits & 1 for entry in entries):
            raise FeatcacheError(f"{path} is protected by a password; unpack it and give the folder.")
        self.update({_member_name(self._name(entry)): entry for entry in entries})

    @staticmethod
    def _stated_count(path: str) -> int:
        """Read the number of entries from the ZIP64 end record, before any are listed. A small zip gives 0."""
        with Path(path).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 2**16 - 98, 0))
            found = re.search(rb"(?s)PK\x06\x06.{28}(.{8}).{16}PK\x06\x07", file.read())
        return int.from_bytes(found[1], "little") if found else 0

    @staticmethod
    def _name(entry: zipfile.ZipInfo) -> str:
        """macOS and Linux write names in UTF-8 without setting the flag that says so."""
        with suppress(UnicodeError):
            return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
        return entry.filename

    def read(self, member: str) -> bytes:
        entry = self[member]
        _limit_size(entry.file_size)
        try:
            with self._file.open(entry) as file:
                return file.read(entry.file_size)  # the limit guards against an entry that understates its size
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError) as error:
            raise OSError(errno.EIO, f"it cannot be unpacked: {error}") from error


class _Tar(dict[str, tuple[int, int]]):
    """An uncompressed tar file, as a mapping from each member's name to its offset and size."""

    def __init__(self, path: str) -> None:
        self._path = path
        with Path(path).open("rb") as file:
            if file.read(8).startswith(_COMPRESSED):
                raise FeatcacheError(
                    f"{path} is a compressed tar file, whose images cannot be read in place; "
                    "decompress it to a plain .tar, or unpack it and give the folder."
                )
        try:
            with tarfile.open(path, "r:") as archive:
                for count, entry in enumerate(archive, 1):
                    _limit_count(path, count)
                    if entry.isfile() and not entry.issparse():
                        self[_member_name(entry.name)] = entry.offset_data, entry.size
                    elif entry.islnk() and (first := self.get(_member_name(entry.linkname))):
                        self[_member_name(entry.name)] = first
        except tarfile.TarError as error:
            raise _unreadable(path, "tar", error) from error

    def read(self, member: str) -> bytes:
        offset, size = self[member]
        _limit_size(size)
        with Path(self._path).open("rb") as file:
            file.seek(offset)
            return file.read(size)


class _Parquet:
    """A row group can only be decoded from its start. It is streamed in blocks, and the latest blocks are kept."""

    _lock = Lock()
    _blocks: OrderedDict[tuple["_Parquet", str, int, int], Any] = OrderedDict()  # noqa: RUF012
    _streams: OrderedDict[tuple["_Parquet", str, int], tuple[int, Iterator[Any]]] = OrderedDict()  # noqa: RUF012
    """For each row group that was recently read in part: the next block's number, and an iterator from that block on.
    """
    _held = 0

    def __init__(self, path: str) -> None:
        import pyarrow.parquet as pq

        try:
            self._path, self.metadata = path, pq.read_metadata(path)
        except (pa.ArrowException, ValueError) as error:
            raise _unreadable(path, "Parquet", error) from error
        groups = [self.metadata.row_group(number) for number in range(self.metadata.num_row_groups)]
        _limit_count(path, self.metadata.num_rows)
        _limit_growth(path, sum(group.total_byte_size for group in groups))
        self._starts = [0, *accumulate(group.num_rows for group in groups)]
        self._row_bytes = [group.total_byte_size // max(group.num_rows, 1) + 1 for group in groups]
        self._columns = set(self.metadata.schema.to_arrow_schema().names)

    def __contains__(self, member: str) -> bool:
        column, _, row = member.rpartition("/")
        return column in self._columns and row.isdecimal() and int(row) < self._starts[-1]

    def read(self, member: str) -> bytes:

        if member not in self:
            raise KeyError(member)
        column, _, row = member.rpartition("/")
        group = bisect_right(self._starts, int(row)) - 1
        _limit_size(self._row_bytes[group])
        length = min(max(_BLOCK_BYTES // self._row_bytes[group], 1), 256)
        block, at = divmod(int(row) - self._starts[group], length)
        with self._lock:
            try:
                if (key := (self, column, group, block)) not in self._blocks:
                    self._decode_up_to(column, group, block, length)
            except (pa.ArrowException, OSError, StopIteration) as error:
                raise OSError(errno.EIO, f"its row group is damaged: {error}") from error
            self._blocks.move_to_end(key)
            cell = self._blocks[key][at]
        content = cell.as_py()
        content = content.get("bytes") if isinstance(content, dict) else content
        return content if isinstance(content, bytes) else b""

    def _decode_up_to(self, column: str, group: int, block: int, length: int) -> None:
        import pyarrow.parquet as pq

        first, stream = self._streams.pop((self, column, group), (0, None))
        if stream is None or first > block:
            file = pq.ParquetFile(self._path, metadata=self.metadata, buffer_size=1 << 20, pre_buffer=False)
            first, stream = 0, file.iter_batches(length, [group], [column], use_threads=False)
        for number in range(first, block + 1):
            cells = next(stream).column(0)
            if (earlier := self._blocks.pop((self, column, group, number), None)) is not None:
                _Parquet._held -= earlier.nbytes
            self._blocks[self, column, group, number] = cells
            _Parquet._held += cells.nbytes
            while _Parquet._held > HELD_BYTES and len(self._blocks) > 1:
                _Parquet._held -= self._blocks.popitem(last=False)[1].nbytes
        if self._starts[group] + (block + 1) * length < self._starts[group + 1]:
            self._streams[self, column, group] = block + 1, stream
            if len(self._streams) > 2:
                self._streams.popitem(last=False)
