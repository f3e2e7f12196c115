"""Matches image URLs, as in MUSTI, to the files that the user saved. Nothing is downloaded."""

import os
import posixpath
import re
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote

from featcache.data.tables.cells import first_few
from featcache.data.tables.name_lists import tidy
from featcache.progress import Progress

URL = r"(?i)^https?://"


def find_folder(urls: list[str], home: Path) -> Path:
    """Return `home` or a folder directly below it, whichever holds the most files that are named like the URLs."""
    wanted = {_normalised(name) for url in urls for name in _last_parts(url)}
    folders = [home, *sorted(path for path in home.glob("[!.]*/") if path.is_dir())]
    return max(folders, key=lambda folder: len(wanted & {_normalised(name) for name in _listing(folder)}))


def match_files(urls: list[str], root: Path, progress: Progress) -> dict[str, str]:
    """Map each URL to a file below `root`: its whole address if that exists (see `wget -x`), or else its file name.

    If several URLs end in the same file name, it is unknown which of them the file came from. Each is then mapped to
    its whole address, so that its rows are set aside as missing until the user saves the right image there.
    """
    listing = _listing(root)
    similar = {_normalised(name): name for name in listing}
    files, addresses_of = {}, defaultdict(set)
    for url in urls:
        address, names = _address(url), _last_parts(url)
        held = [name for name in names if name in listing] or [similar.get(_normalised(name), "") for name in names]
        name = next(filter(None, held), names[-1])
        addresses_of[name].add(address)
        files[url] = address if address.partition("/")[0] in listing and os.path.lexists(root / address) else name

    shared = [url for url in urls if files[url] != _address(url) and len(addresses_of[files[url]]) > 1]
    missing = sorted(url for url in urls if files[url] != _address(url) and files[url] not in listing)
    for url in shared[:10]:
        others = first_few(sorted(addresses_of[files[url]] - {_address(url)}), 5)
        progress.warn(
            f"{url} shares the file name {files[url]!r} with {others}, "
            f"so it gets no image until you save its own as {root / _address(url)}."
        )
    if len(shared) > 10:
        progress.warn(f"{len(shared) - 10:,} more URLs share a file name; `wget -x` saves each under its address.")
    # If all files are missing, the images are elsewhere. That is reported later, by the commands that open them.
    if 0 < len(missing) < len(urls):
        progress.warn(f"{root} has no file for {len(missing):,} of {len(urls):,} URLs: {first_few(missing, 5)}.")
    return files | {url: _address(url) for url in shared}


def _address(url: str) -> str:
    return posixpath.normpath("/" + unquote(re.sub(URL, "", url).partition("#")[0]).lstrip("/")).lstrip("/")


def _last_parts(url: str) -> list[str]:
    """Return the names that a downloader may give the file: with or without the query, and with or without escapes."""
    path, mark, query = url.partition("#")[0].partition("?")
    last = path.rstrip("/").rpartition("/")[2]
    return [last + mark + query, unquote(last + mark + query), unquote(last), last]


def _listing(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*")}


def _normalised(name: str) -> str:
    """Normalise a name, so that names that are the same file on macOS or Windows are equal."""
    return tidy(name).casefold()
