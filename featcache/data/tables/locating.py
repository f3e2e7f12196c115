"""Finds the file for each `image` cell, which may be a path, a URL, an id, or a path from another machine."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd

from featcache.data import archives
from featcache.data.tables import urls
from featcache.data.tables.listing import DERIVED, IMAGE_SUFFIX, list_files, split_within, walk
from featcache.data.tables.source import Source
from featcache.errors import FeatcacheError

SEARCHED = 100_000
"""Without `--root`, a folder is searched only if it has at most this many files, and 20 more for each row."""

_SAMPLE = 32
_SUFFIX = re.compile(rf"(?i){IMAGE_SUFFIX}$")
# These two are matched against every row. With \s or \w in them, pandas would do that in Python and not in Arrow.
_FOREIGN = r"^(?:/|[A-Za-z][A-Za-z0-9]*:/)"
_SEVERAL = rf"(?i){IMAGE_SUFFIX}['\"]?[;,| \n].*{IMAGE_SUFFIX}[]'\";,| ]*$"
_LOCAL_FILES = r"^(?:https?://[^/]*)?/data/local-files/?\?d="
TABLE_FOLDERS = re.compile(r"(?i)anno(?:tations?)?|meta(?:data)?|labels|lists|splits")
_DERIVED = re.compile(rf"(?i)(?:^|[/_ -])(?:{DERIVED})/")


class Locator:
    """Finds the image files of one source. It searches only if the paths do not exist as they are written."""

    def __init__(self, source: Source, home: Path, rows: int) -> None:
        self.root = source.root or home
        """The folder that the files are relative to. `locate` may change it, unless the user gave it."""
        self._source, self._most = source, SEARCHED + 20 * rows
        self._may_move = not source.root and home != source.path

    def locate(self, images: pd.Series, splits: pd.Series, folder: str = "") -> pd.Series:
        """Return a file for each cell. `folder` is the table's folder below the root, and `splits` break ties."""
        paths = self._local_paths(images.str.replace("\\", "/", regex=False))
        if folder and any(self._exists(posixpath.join(folder, path)) for path in _sample(paths)):
            return paths.where(paths.str.contains(_FOREIGN), f"{folder}/" + paths)
        if all(there := [self._exists(path) for path in _sample(paths)]):
            return paths
        self._may_move &= not any(there)
        if self._source.need_images and any(re.search(_SEVERAL, path) for path in _sample(paths)):
            several = paths.isin([path for path in paths[paths.str.contains(_SEVERAL)] if not self._exists(path)])
            cause = "lists several files, but a cell names one image; give each its own row, and a shared `group`"
            self._source.refuse(images, several, cause)
        kinds = paths.str.contains(_FOREIGN) * 2 + paths.str.contains(_SUFFIX.pattern)
        kinds = kinds.mask(images.str.contains(urls.URL), -1)  # `_local_paths` has already matched the URLs
        for kind in sorted(set(kinds.unique()) - {-1}):
            # If some paths of a kind exist, the others are really missing: a file of the same name is another image.
            unresolved = paths[kinds == kind]
            if not any(map(self._exists, _sample(unresolved))):
                found = self._shortened(unresolved)
                found = self._searched(unresolved, splits, folder, images) if found is None else found
                if (changed := found != unresolved).any():
                    first = changed.idxmax()
                    self._source.progress.note(
                        f"Found {changed.sum():,} images by the ends of their paths, as they are not where "
                        f"{self._source.name} says: {images[first]} is {self.root / found[first]}."
                    )
                    paths = paths.mask(paths.index.isin(unresolved.index), found)
        return paths

    def _exists(self, path: str) -> bool:
        return archives.is_file(os.path.join(self.root, path))  # noqa: PTH118

    def _local_paths(self, paths: pd.Series) -> pd.Series:
        """Convert URLs, `~/` and accented names to the paths that the files have on this machine."""
        is_odd = paths.str.contains(r"(?i)^~/|^(?:file|https?)://|^/data/local-files|[^\x00-\x7f]")
        odd = paths[is_odd].unique().tolist()
        found: dict[str, str] = {}
        if linked := [path for path in odd if re.match(urls.URL, path) and not re.match(_LOCAL_FILES, path)]:
            self.root = self._source.root or urls.find_folder(linked, self.root)
            found = urls.match_files(linked, self.root, self._source.progress)
        found |= {path: self._on_disk(path) for path in odd if path not in found}
        return pd.Series([found.get(path, path) for path in paths.tolist()], paths.index, str) if found else paths

    def _on_disk(self, path: str) -> str:
        """Expand `file://` and `~/`, and try both Unicode forms, as macOS stores an accent apart from its letter."""
        if start := re.match(rf"file://(/(?=[A-Za-z]:))?|{_LOCAL_FILES}", path):
            path = unquote(path[start.end() :]).replace("\\", "/")
        if path.startswith("~/"):
            path = Path(path).expanduser().as_posix()
        forms = dict.fromkeys([path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)])
        return next((form for form in forms if len(forms) > 1 and self._exists(form)), path)

    def _shortened(self, paths: pd.Series) -> pd.Series | None:
        """Drop the fewest shared leading folders that make most paths exist, or return None. This needs no search."""
        shared, sample = _shared_folder(paths), _sample(paths)
        for slash in re.finditer("/+", shared):
            if 2 * sum(self._exists(path[slash.end() :]) for path in sample) > len(sample):
                return paths.str.slice(slash.end())
        return None

    @cached_property
    def _images(self) -> tuple[Path, list[str]]:
        """The folder to search and the images in it. For a table in a folder such as `annotations`, try the parent
        first.
        """
        folders = [self.root]
        if self._may_move and TABLE_FOLDERS.fullmatch(self.root.name):
            folders.insert(0, self.root.parent)
        for folder in folders:
            with suppress(OSError, FeatcacheError):  # a table's images need not exist
                chosen = self._source.root or folder == self._source.path
                if chosen or next(islice(walk(folder), self._most, None), None) is None:
                    files = self._source.files if folder == self._source.path else list_files(folder)
                    if images := list(filter(_SUFFIX.search, files)):
                        return folder, images
        return self.root, []

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for file in self._images[1]:
            found[_stem(file)].append(file)
        return found

    def _searched(self, paths: pd.Series, splits: pd.Series, folder: str, images: pd.Series) -> pd.Series:
        """Replace each path by the one file whose path ends in the same way, if there is exactly one."""
        if not any(_stem(path) in self._by_stem or _unprefixed(path) in self._by_stem for path in _sample(paths)):
            return paths
        self.root, shared = self._images[0], _shared_folder(paths).count("/")
        wanted = list(zip(paths.tolist(), splits[paths.index].tolist(), strict=True))
        index_of = cache(lambda stem: _PathEnds(self._by_stem.get(stem, [])))
        fits, claimed_by = {}, defaultdict(set)
        for path, split in dict.fromkeys(wanted):
            stem = _stem(path) if _stem(path) in self._by_stem else _unprefixed(path)
            fits[path, split] = files = _preferred(index_of(stem).fitting(path, shared), path, split, folder)
            if len(files) == 1:
                claimed_by[files[0]].add(path)
        contested = {file for file, claimants in claimed_by.items() if len(claimants) > 1}
        ambiguous = [len(files := fits[row]) > 1 or not contested.isdisjoint(files) for row in wanted]
        if self._source.need_images and any(ambiguous):
            files = fits[first := wanted[ambiguous.index(True)]]
            cause = (
                f"fits both {files[0]!r} and {files[1]!r} in {self.root}; give the right folder with --root"
                if len(files) > 1
                else f"fits {files[0]!r} in {self.root}, but so does {min(claimed_by[files[0]] - {first[0]})!r}; "
                "arrange the images in the folders that the table names"
            )
            self._source.refuse(images[paths.index], np.array(ambiguous), f"{cause}, or write whole paths")
        files = [fits[row][0] if fits[row] and not tie else row[0] for row, tie in zip(wanted, ambiguous, strict=True)]
        return pd.Series(files, paths.index, str)


class _PathEnds:
    """An index of files with the same stem, by their last folders. In CheXpert, most files share a name."""

    def __init__(self, files: list[str]) -> None:
        self._files = defaultdict(list)
        for file in files:
            folders = _folders(file)
            for start in range(len(folders) + 1):
                self._files[folders[start:]].append(file)

    def fitting(self, path: str, shared: int) -> list[str]:
        """Return the files whose paths have the longest ending in common with `path`.

        The first `shared` folders of `path` are the same in all rows, so a file need not have them. A file matches if
        it has all the other folders, or if its whole path is the end of `path`.
        """
        folders, suffix = _folders(path), _suffix(path)
        for start in range(len(folders) + 1):
            dropped = split_within(folders[start - 1]) if start else ""
            files = [
                file
                for file in self._files.get(folders[start:], ())
                if suffix in ("", _suffix(file))
                and (start <= shared or _folders(file) == folders[start:])
                and (not dropped or split_within(posixpath.dirname(file)) in ("", dropped))
            ]
            if files:
                return files
        return []


def _preferred(files: list[str], path: str, split: str, folder: str) -> list[str]:
    """Choose among several matching files.

    In order of importance, prefer files that are not masks, that lie below the table's folder, that are in the row's
    split, and whose name is spelt exactly as in the table.
    """
    if len(files) < 2:
        return files
    name = posixpath.basename(path)
    files = [file for file in files if not _DERIVED.search(file)] or files
    files = [file for file in files if file.startswith(f"{folder}/")] or files
    files = [file for file in files if split and split_within(posixpath.dirname(file)) == split] or files
    files = [file for file in files if name in (posixpath.basename(file), Path(file).stem)] or files
    # Folders that differ only in case are one folder on Windows and macOS, and Kaggle's HAM10000 has both.
    return list({(_folders(file), posixpath.basename(file)): file for file in files}.values())


def distinct_names(images: pd.Series, files: pd.Series) -> pd.Series:
    """Return the `image` cells, or the files if one cell stands for several files, as results are joined by `image`."""
    is_clear = images.equals(files) or len(set(zip(images.tolist(), files.tolist(), strict=True))) == images.nunique()
    return images if is_clear else files


def names_any(cells: pd.Series, files: list[str]) -> bool:
    """Whether any cell could refer to one of `files`, whatever folder the file is in."""
    stems, paths = set(map(_stem, files)), cells.str.strip().str.replace("\\", "/", regex=False).tolist()
    return any(_stem(path) in stems or _unprefixed(unquote(path)) in stems for path in paths)


def _sample(paths: pd.Series) -> list[str]:
    return paths.iloc[:: max(len(paths) // _SAMPLE, 1)].tolist()


def _shared_folder(paths: pd.Series) -> str:
    """The folder that all paths start with, with its last slash."""
    start = os.path.commonprefix([paths.min(), paths.max()])  # noqa: RUF071
    return start[: start.rfind("/") + 1]


def _normalised(text: str) -> str:
    return (text if text.isascii() else unicodedata.normalize("NFC", text)).lower()


def _folders(path: str) -> tuple[str, ...]:
    return tuple(_normalised(path).split("/")[:-1])


def _suffix(path: str) -> str:
    return found[0].lower() if (found := _SUFFIX.search(path)) else ""


def _stem(path: str) -> str:
    """A file's name without case or suffix. A number also loses its leading zeros, as it does in a spreadsheet."""
    stem = _normalised(_SUFFIX.sub("", path.rpartition("/")[2]))
    return stem.lstrip("0") if stem.isdecimal() else stem


def _unprefixed(path: str) -> str:
    """The stem of a file before it was uploaded to Label Studio, which puts eight hexadecimal digits in front."""
    return _stem(re.sub(r"^.*/upload/(?:\d+/)?[0-9a-f]{8}-", "", path))
