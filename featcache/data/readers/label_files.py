"""Reads a folder whose rows are defined by table files in it.

The tables may be `metadata.csv`, one list for each split, Parquet shards, or a single table beside the images.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import pandas as pd

from featcache.data import archives
from featcache.data.readers import sidecars
from featcache.data.readers.folders import folder_cells
from featcache.data.readers.layouts import derived_images, folder_roles
from featcache.data.tables.assembling import assemble
from featcache.data.tables.cells import first_few
from featcache.data.tables.flags import flag_columns
from featcache.data.tables.headers import header_key, header_keys, image_candidates, image_column, is_label_like
from featcache.data.tables.listing import are_strays, is_image, split_named, split_within
from featcache.data.tables.locating import TABLE_FOLDERS, Locator, distinct_names, names_any
from featcache.data.tables.name_lists import Names, tidy
from featcache.data.tables.source import Rows, Source
from featcache.data.tables.table import Table
from featcache.errors import FeatcacheError

_METADATA = re.compile(r"(?i)(?:metadata\.(?:csv|jsonl|parquet)|_classes\.csv|_annotations\.(?:csv|coco\.json))")
"""The names that Hugging Face and Roboflow give to a folder's table."""
_NOT_LABELS = re.compile(r"(?i)submission|prediction|readme|licen[cs]e|(?<![a-z])(?:log|result|history|score)s?[\W_]")
_MOST_TRIED = 20


@dataclass(frozen=True, eq=False)
class _Part:
    """One table file, by its path below the folder, with the rows that were read from it."""

    file: str
    rows: Rows

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.file)

    @property
    def split(self) -> str:
        return split_within(self.folder) or split_within(self.file)


def folder_with_tables(source: Source, suffixes: tuple[str, ...], read: Callable[[Source], Rows]) -> Table | None:
    """Read a folder by its tables, or return None. `read` is the reader for files that end in one of `suffixes`."""
    tables = [file for file in source.files if file.lower().endswith(suffixes)]
    if not tables:
        return None
    folder = _Folder(source, tables, read)
    parts = folder.metadata() or folder.shards() or folder.split_tables() or folder.lone_table()
    if not parts:
        return None
    source.progress.note(f"Reading the rows of {source.name} from {first_few([part.file for part in parts], 3)}.")
    renames = {ours: theirs for ours, theirs in source.renames.items() if ours != "image"}
    return assemble(folder.joined(parts), replace(source, renames=renames), source.path)


class _Folder:
    """A folder that may hold tables.

    `metadata`, `shards`, `split_tables` and `lone_table` each look for tables by one rule, and return an empty list if
    the rule does not apply. `joined` combines the tables that were found.
    """

    def __init__(self, source: Source, tables: list[str], read: Callable[[Source], Rows]) -> None:
        self._source, self._read = source, read
        self._images = [file for file in source.files if is_image(file)]
        beside = {file for suffix in sidecars.SUFFIXES for file in sidecars.beside(self._images, tables, suffix)}
        self._tables = [t for t in tables if t not in beside and not _NOT_LABELS.search(posixpath.basename(t))]
        self._classes: dict[str, set[str]] = defaultdict(set)
        """The class folders of each split."""
        self._derived = derived_images(self._images) if self._tables else set()
        with suppress(FeatcacheError):  # a layout that makes no sense has no classes
            folders = {posixpath.dirname(image) for image in self._images if image not in self._derived}
            for label, split in folder_roles(folders, source.name).values():
                self._classes[split_named(split) or ""] |= {label} - {""}
        names = set().union(*self._classes.values())
        is_numbered = all(re.fullmatch(r"(?i)(?:part|batch|chunk)[\W_]*\d+|\d{5}", name) for name in names)
        self._has_classes = len(names) > 1 and not is_numbered

    def metadata(self) -> list[_Part]:
        return list(self._parts([file for file in self._tables if _METADATA.fullmatch(posixpath.basename(file))], True))

    def shards(self) -> list[_Part]:
        files = [file for file in self._tables if file.lower().endswith(archives.PARQUET)]
        if not are_strays(self._images):
            return []
        parts = list(self._parts(files, strict=True))
        if self._images and all(part.rows.files is None for part in parts):
            return []
        # Hugging Face keeps each configuration in a folder, and gives all its shards the same class names.
        kinds = {}
        for part in parts:
            configuration = tuple(name for name in part.folder.split("/") if name and not split_within(name))
            kinds[configuration, part.rows.named_classes] = part.file
        if len(named := list(kinds.values())) > 1:
            raise FeatcacheError(
                f"{self._source.name} has {named[0]} and {named[1]}, which seem to be of different data sets; "
                "give one file, or a folder that holds the files of one."
            )
        return parts

    def split_tables(self) -> list[_Part]:
        """Tables named for a split, and those in the folder of a split that has no class folders."""
        files = [
            file
            for file in self._tables
            if (split_within(file) and _is_at_top(file))
            or ((split := split_named(posixpath.dirname(file))) and not self._classes[split])
        ]
        parts = list(self._parts(files, strict=not self._has_classes)) if len(files) <= _MOST_TRIED else []
        parts = [part for part in parts if not self._has_classes or self._names_images(part)]
        labelled = [part for part in parts if self._has_labels(part)]
        if self._images and not labelled:
            return []
        parts = [part for part in parts if part in labelled or part.split not in {other.split for other in labelled}]
        for split in ("train", "val", "test"):
            self._refuse_several([part for part in parts if part.split == split], f"its {split} split")
        return parts

    def lone_table(self) -> list[_Part]:
        files = [file for file in self._tables if _is_at_top(file)]
        if self._source.declines_labels or len(files) > _MOST_TRIED:
            return []
        parts = [
            part for part in self._parts(files, strict=False) if self._has_labels(part) and self._names_images(part)
        ]
        if self._has_classes and parts and not any(part.rows.named_classes for part in parts):
            self._source.progress.warn(
                f"The folders are the classes; if {parts[0].file} has the labels, give that file."
            )
            return []
        self._refuse_several(parts, "its images")
        return parts

    def joined(self, parts: list[_Part]) -> Rows:
        """The rows of all parts, and those of the split folders that no table covers."""
        source = self._source
        locator = Locator(source, source.path, 0)
        located = [self._located(part, locator) for part in parts]
        cells, file = _stacked([cells for cells, _ in located]), pd.concat([files for _, files in located])
        if locator.root == source.path and len(more := self._unlisted(parts, cells, file)):
            cells, file = _stacked([cells, more]), pd.concat([file, more["image"]])
        if "split" in cells and cells["split"].isin(["train", ""]).all() and parts[0].split:
            cells = cells.drop(columns="split")  # Hugging Face calls a data set's only split "train"
        first, cells = parts[0].rows, cells.assign(image=distinct_names(cells["image"], file))
        return replace(first, cells=self._with_folders(cells, file), files=file, root=locator.root)

    def _unlisted(self, parts: list[_Part], cells: pd.DataFrame, files: pd.Series) -> pd.DataFrame:
        """Return rows for the split folders that no table covers, and warn of other images that no table lists."""
        source, listed, covered = self._source, set(files.str.lower().tolist()), {part.split for part in parts}
        rest = [image for image in self._images if image.lower() not in listed]
        others = [] if "" in covered else [i for i in rest if split_named(i.partition("/")[0]) not in (None, *covered)]
        if left := set(rest) - set(others) - self._derived:
            source.progress.warn(f"Leaving out {len(left):,} images that no table lists, such as {min(left)}.")
        more = folder_cells(source, others) if others else pd.DataFrame()
        if "label" not in more or source.declines_labels:
            return more.drop(columns="label", errors="ignore")
        header = next((name for name in cells if header_key(name) in header_keys("label", source.renames)), None)
        if header is None or set(Names.parse(cells[header]).names).isdisjoint(more["label"]):
            raise FeatcacheError(
                f"{source.name} has class folders such as {max(more['label'])!r}, which are not among the labels in "
                f"{parts[0].file}; give each split a table, or move that table away to use the folders alone."
            )
        return more.rename(columns={"label": header})

    def _located(self, part: _Part, locator: Locator) -> tuple[pd.DataFrame, pd.Series]:
        """Return a table's cells and each row's file. The cells get `image`, and `split` if its path names one."""
        cells, source = part.rows.cells, self._source.below(part.file)
        at = image_column(cells, source)
        images = cells.iloc[:, at].str.strip()
        others = cells.iloc[:, [n for n, name in enumerate(cells.columns) if n != at and tidy(name)]]
        others = others.rename(columns=lambda name: f"{name}_" if header_key(name) in ("image", "images") else name)
        named = images[images != ""].rename("image")
        if (files := part.rows.files) is not None:
            outside = files.str.contains(r"^(?:/|[A-Za-z]:)") | (not part.folder)
            files = files.where(outside, f"{part.folder}/" + files)
            files = files if locator.root == self._source.path else f"{self._source.path.as_posix()}/" + files
            images = files.where(images == part.rows.files, images)
        else:
            files = locator.locate(named, pd.Series(part.split, named.index), part.folder) if len(named) else named
            files = files.reindex(cells.index, fill_value="")
            images = images if _is_at_top(part.file) else files
        cells = others.assign(image=images)
        if part.split and not set(header_keys("split", source.renames)) & set(map(header_key, cells.columns)):
            cells["split"] = pd.Series(part.split, cells.index).where(images != "", "")
        index = pd.Index([f"{row} of {part.file}" for row in cells.index])
        return cells.set_axis(index), files.set_axis(index)

    def _with_folders(self, cells: pd.DataFrame, files: pd.Series) -> pd.DataFrame:
        """If the tables have no labels, add the class folders as a column `folder`, which the user can choose as
        labels.
        """
        keys = set(map(header_key, cells.columns))
        if not self._has_classes or keys & {"folder", *header_keys("label", {})} or len(flag_columns(cells)) > 1:
            return cells
        folders = files.map(posixpath.dirname)
        with suppress(FeatcacheError):
            roles = folder_roles(set(folders), self._source.name)
            return cells.assign(folder=folders.map(lambda folder: roles[folder][0]))
        return cells

    def _parts(self, files: list[str], strict: bool) -> Iterator[_Part]:
        """Read the `files`, and yield those that have an image column. Unless `strict`, skip unreadable ones."""
        for file in files:
            try:
                rows = self._read(self._source.below(file))
            except FeatcacheError as error:
                if strict:
                    raise
                self._source.progress.note(f"Ignoring a file that is not a table of images: {error}")
                continue
            if len(rows.cells) and image_candidates(rows.cells, self._source.renames):
                yield _Part(file, rows)

    def _has_labels(self, part: _Part) -> bool:
        """Whether a table has labels or texts, and so is more than a list of images."""
        cells, keys = part.rows.cells, set(map(header_key, part.rows.cells.columns))
        ours = {key for column in ("label", "text") for key in header_keys(column, self._source.renames)}
        return bool(keys & ours) or any(map(is_label_like, keys)) or len(flag_columns(cells)) > 1

    def _names_images(self, part: _Part) -> bool:
        """Whether a table names any of the folder's images. It is assumed to if the images are elsewhere."""
        cells = part.rows.cells.iloc[:, image_candidates(part.rows.cells, self._source.renames)[0]]
        return not self._images or bool(self._source.root) or names_any(cells, self._images)

    def _refuse_several(self, parts: list[_Part], what: str) -> None:
        if len(parts) > 1:
            raise FeatcacheError(
                f"{self._source.name} has both {parts[0].file} and {parts[1].file} for {what}; "
                "give the table that you mean in place of the folder, or move the other away."
            )


def _stacked(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the frames. Headers that differ only in case or spaces become one column."""
    spelling: dict[str, str] = {}
    alike = []
    for frame in frames:
        names: list[str] = []
        for name in frame.columns:
            name = spelling.setdefault(header_key(name).replace("labels", "label"), name)
            while name in names:
                name += "_"
            names.append(name)
        alike.append(frame.set_axis(names, axis=1))
    return pd.concat(alike).fillna("")


def _is_at_top(file: str) -> bool:
    """Whether a file lies directly in the source's folder, or in a folder of tables such as `annotations`."""
    return "/" not in file or bool(TABLE_FOLDERS.fullmatch(posixpath.dirname(file)))
