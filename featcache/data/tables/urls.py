"""Images named by URL, as in MUSTI, to the files that the user saved them as. Nothing is downloaded."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from featcache.data.tables.name_lists import tidy
from featcache.progress import Progress

URL = r"(?i)^https?://"


def find_folder(urls: list[str], home: Path) -> Path:
    """`home` or the folder directly below it, whichever holds most of the URLs' last parts."""
    wanted = {_loose(name) for url in urls for name in _last_parts(url)}
    folders = [home, *sorted(path for path in home.glob("[!.]*/") if path.is_dir())]
    return max(folders, key=lambda folder: len(wanted & {_loose(name) for name in _listing(folder)}))


def match_files(urls: list[str], root: Path, progress: Progress) -> dict[str, str]:
    """Each distinct URL's file below `root`: its whole address if that exists (`wget -x`), else its last part.

    Where URLs share a last part, nothing tells whose image that file is. Each then maps to its whole address, so
    that its rows are set aside as missing until the user puts the right image there.
    """
    listing = _listing(root)
    similar = {_loose(name): name for name in listing}
    files, users = {}, defaultdict(set)
    for url in urls:
        address, names = _address(url), _last_parts(url)
        held = [name for name in names if name in listing] or [similar.get(_loose(name), "") for name in names]
        name = next(filter(None, held), names[-1])
        users[name].add(address)
        files[url] = address if address.partition("/")[0] in listing and os.path.lexists(root / address) else name

    shared = [url for url in urls if files[url] != _address(url) and len(users[files[url]]) > 1]
    missing = [url for url in urls if files[url] != _address(url) and files[url] not in listing]
    for url in shared[:10]:
        progress.warn(
            f"{url} shares the file name {files[url]!r} with {_some(users[files[url]] - {_address(url)})}, "
            f"so it gets no image until you save its own as {root / _address(url)}."
        )
    if len(shared) > 10:
        progress.warn(f"{len(shared) - 10:,} more URLs share a file name; `wget -x` saves each under its address.")
    # No file at all means that the images are elsewhere, which only matters to those who go on to open them.
    if 0 < len(missing) < len(urls):
        progress.warn(f"{root} has no file for {len(missing):,} of {len(urls):,} URLs: {_some(missing)}.")
    return files | {url: _address(url) for url in shared}


def _address(url: str) -> str:
    return posixpath.normpath("/" + unquote(re.sub(URL, "", url).partition("#")[0]).lstrip("/")).lstrip("/")


def _last_parts(url: str) -> list[str]:
    """What downloaders call the file: with the query or without, with percent escapes or without."""
    path, mark, query = url.partition("#")[0].partition("?")
    last = path.rstrip("/").rpartition("/")[2]
    return [last + mark + query, unquote(last + mark + query), unquote(last), last]


def _listing(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*")}


def _loose(name: str) -> str:
    """Equal for names that are one file on macOS or Windows."""
    return tidy(name).casefold()


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5:,} more" if len(listed) > 5 else "")
