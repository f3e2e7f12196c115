"""Atomic file writes: a file appears complete or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from featcache.errors import FeatcacheError

TEMPORARY = ".featcache-tmp"


@contextmanager
def published(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the name `path` only once it is complete and on the disk."""
    temporary = path.with_name(uuid.uuid4().hex + TEMPORARY)
    try:
        with temporary.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # the rename must be durable before anything that it supersedes is deleted
        folder = os.open(path.parent, os.O_RDONLY)
        with suppress(OSError):  # some network file systems have no such call
            os.fsync(folder)
        os.close(folder)


@contextmanager
def output(path: Path) -> Iterator[IO[bytes]]:
    """Like `published`, for a file that the user asked for: it creates the folder, and explains a failure.

    If `path` is a symbolic link, the link is replaced and its target is left alone.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with published(path) as file:
            yield file
    except OSError as error:
        raise FeatcacheError(
            f"Cannot write {path} ({error.strerror or error}); make room, or choose another place."
        ) from None
