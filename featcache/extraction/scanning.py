"""Which image each file holds, without reading the files that have not changed."""

import os
import stat
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import xxhash

from featcache.data.archives import file_status, read_file
from featcache.data.images import BadImage, open_image
from featcache.data.images.samples import depth_of
from featcache.data.tables.table import Table
from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.store.index import DEPTH, Index
from featcache.store.shards import among, key_of

SETTLED_NS = 2 * 10**9
"""The coarsest resolution of file times (FAT's). A file younger than this may change again and keep its time."""
_BATCH = 64
"""Files in one task. It is small, so that the threads stay within the Parquet rows that `archives` has decoded."""
_MISSING = "the file is missing"


def scan(table: Table, earlier: Index | None, progress: Progress) -> pd.DataFrame:
    """`look_at` a table that is to take the place of the `earlier` one in its cache."""
    rows = look_at(table, [earlier] if earlier else [], progress)
    if earlier:
        _compare(rows, earlier, table.root, progress)
    return rows


def look_at(table: Table, indexes: Iterable[Index], progress: Progress) -> pd.DataFrame:
    """The `file`, `picture`, `depth`, `stamp` and `reason` of each row, as `Index.rows` has them.

    A file that has not changed since one of the `indexes` was made is not read.
    """
    known: dict[str, tuple[str, str]] = {}
    for index in (index for index in indexes if DEPTH in index.rows):
        stamps, keys, depths = (index.rows[column].tolist() for column in ("stamp", "picture", DEPTH))
        known |= dict(zip(stamps, zip(keys, depths, strict=True), strict=True))
    known.pop("", None)
    codes, files = pd.factorize(pd.Series(table.files, dtype=str))
    names, found = files.tolist(), []
    with progress.bar("Checking files", len(names)) as advance, ThreadPoolExecutor(4) as pool:
        batches = [names[start : start + _BATCH] for start in range(0, len(names), _BATCH)]
        for batch in pool.map(lambda batch: [_look(table.root, file, known) for file in batch], batches):
            found += batch
            advance(len(batch))
    rows = pd.DataFrame(found, columns=["picture", DEPTH, "stamp", "reason"]).iloc[codes].reset_index(drop=True)
    rows.insert(0, "file", table.files)
    return rows


def read_image(path: Path, key: str) -> bytes:
    """Read an image's file, and check that its content still has this key.

    Otherwise features of other content would be stored under the key.
    """
    content = read_file(path)
    if key_of(content) != key:
        raise BadImage("the file changed while it was being read")
    return content


def refuse_mostly_failed(rows: pd.DataFrame, root: Path) -> None:
    failed = rows[rows["reason"] != ""]
    if 2 * len(failed) <= len(rows):
        return
    reason = failed["reason"].mode()[0]
    example = root / failed["file"][failed["reason"] == reason].iloc[0]
    reason, _, fix = reason.partition("; ")  # some reasons come with their own
    if reason == _MISSING:
        fix = "paths are relative to the table, so give the images' folder with --root"
    fix = fix or "check that the `image` column names images, and that they were copied whole"
    raise FeatcacheError(f"Stopped, as {len(failed):,} of {len(rows):,} rows failed ({example}: {reason}); {fix}.")


def _look(root: Path, file: str, known: dict[str, tuple[str, str]]) -> tuple[str, str, str, str]:
    """A file's key, depth, stamp and reason for failure. It avoids pathlib, which is slower than the system call."""
    path = os.path.join(root, file)  # noqa: PTH118
    try:
        now, status = time.time_ns(), file_status(path)
        if not stat.S_ISREG(status.st_mode):
            return "", "", "", "it is not a file"
        # Size and mtime alone miss files that swap names, and copies that keep their times.
        marks = (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        stamp = xxhash.xxh3_64_hexdigest(repr(marks).encode())
        settled = now - max(status.st_mtime_ns, status.st_ctime_ns) > SETTLED_NS
        key, depth = known.get(stamp) or (key_of(content := read_file(path)), depth_of(content))
        return key, depth, stamp if settled else "", ""
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return "", "", "", _MISSING
    except OSError as error:
        return "", "", "", f"the file cannot be read ({error.strerror})"


def _compare(rows: pd.DataFrame, earlier: Index, root: Path, progress: Progress) -> None:
    """Compare `rows` with the cache's.

    Report the files that have changed, keep the keys of the files that are now absent, and try earlier failures again
    without loading a model.
    """
    was = earlier.rows.drop_duplicates("file").set_index("file")["picture"]
    before = rows["file"].map(was).fillna("")
    rows["picture"] = rows["picture"].where(rows["picture"] != "", before)
    changed = rows["file"][(before != "") & (before != rows["picture"])].unique()
    if len(changed) and any(record.source for record in earlier.manifest.backbones):
        progress.note(f"{len(changed):,} files have new content since the last extraction, such as {changed[0]}.")

    failed = (rows["reason"] == "") & among(rows["picture"], earlier.rows["picture"][earlier.rows["reason"] != ""])
    reasons = {}
    for key, file in rows[failed].drop_duplicates("picture")[["picture", "file"]].itertuples(index=False):
        try:
            open_image(read_image(root / file, key), at_least=224)
        except (BadImage, OSError) as error:
            reasons[key] = str(error)
    set_aside(rows, reasons)


def set_aside(rows: pd.DataFrame, reasons: dict[str, str]) -> None:
    """Give the usable rows of these images their reasons, in place."""
    if reasons:
        rows["reason"] = rows["reason"].where(rows["reason"] != "", rows["picture"].map(reasons).fillna(""))
