"""An encoder's files: finding them in a folder, hashing them, and noticing cheaply that they have not changed."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from featcache.errors import FeatcacheError


class Stamp(NamedTuple):
    """What `stat` says of a file."""

    path: str
    size: int
    mtime_ns: int


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(str(path), status.st_size, status.st_mtime_ns)


def unchanged(stamps: Iterable[Sequence[Any]]) -> bool:
    """Whether there are stamps, and every stamped file is still there with its size and time."""
    stamps = list(stamps)
    try:
        return bool(stamps) and all(stamp(Path(entry[0])) == tuple(entry) for entry in stamps)
    except OSError:
        return False


def identify(files: Sequence[Path], settings: dict[str, Any]) -> tuple[str, tuple[Stamp, ...]]:
    """A hash of the files' contents and the settings, in which no path or time takes part; and the stamps.

    The files' folders are stamped too, since a file added there can take precedence.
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
    """The files that match the first of `patterns` to match any."""
    for pattern in patterns:
        if found := sorted(folder.glob(pattern)):
            return found
    raise FeatcacheError(f"The folder {folder} holds no weights; save them there as {patterns[0].replace('*', '')}.")


def read_config(path: Path) -> Any:
    """The JSON in an optional config file, or an empty dict."""
    return json.loads(path.read_bytes()) if path.is_file() else {}
