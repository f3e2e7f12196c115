"""An encoder's files: finding them in a folder, hashing them, and noticing cheaply that they have not changed."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import xxhash

from featcache.errors import FeatcacheError

Stamp = tuple[str, int, int]
"""A file's path, size and modification time in nanoseconds."""


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns


def unchanged(stamps: Iterable[Sequence[Any]]) -> bool:
    """Whether there are stamps, and every stamped file is still there with its size and time."""
    stamps = list(stamps)
    try:
        return bool(stamps) and all(stamp(Path(entry[0])) == tuple(entry) for entry in stamps)
    except OSError:
        return False


def identify(files: Sequence[Path], settings: dict[str, Any]) -> tuple[str, tuple[Stamp, ...]]:
    """Return a hash of the files' contents and the settings, and the files' stamps.

    No path or time affects the hash. The files' folders are stamped too, because a file that is added there could be
    loaded instead.
    """
    stamps = tuple(stamp(path) for path in (*files, *sorted({file.parent for file in files})))
    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True).encode())
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, xxhash.xxh3_128).digest())
    return digest.hexdigest(), stamps


def commit_of(file: Path) -> str:
    """The commit that a file from the Hub belongs to."""
    return next(folder.name for folder in file.parents if folder.parent.name == "snapshots")


def weight_files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """The files in `folder` that match a pattern. The patterns are tried in order until one matches."""
    for pattern in patterns:
        if found := sorted(folder.glob(pattern)):
            return found
    raise FeatcacheError(f"The folder {folder} holds no weights; save them there as {patterns[0].replace('*', '')}.")


def read_config(path: Path) -> Any:
    """The JSON in an optional config file, or an empty dict."""
    return json.loads(path.read_bytes()) if path.is_file() else {}
