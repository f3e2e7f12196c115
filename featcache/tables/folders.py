"""Folders of pictures, whose paths give the labels and the splits."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.tables.columns import split_named
from featcache.tables.files import read_text

PICTURE_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .hif .j2k .jfif .jp2 .jpe .jpeg .jpg .mpo .pbm .pcx .pgm .png .pnm .ppm .psd .qoi "  # noqa: SIM905
    ".tga .tif .tiff .webp".split()
)
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}


def list_files(root: Path) -> list[str]:
    """The sorted paths below `root`, less what operating systems, notebooks and version control leave behind."""
    return sorted(_walk(root, "", frozenset()))


def read_folder(root: Path, files: list[str], progress: Progress) -> pd.DataFrame:
    """A frame of strings with a row for each picture among `files`, numbered from 1. No column is all empty."""
    suffixes = ["." + file.rpartition("/")[2].rpartition(".")[2].lower() for file in files]
    images = [file for file, suffix in zip(files, suffixes, strict=True) if suffix in PICTURE_SUFFIXES]
    others = Counter(suffix for suffix in suffixes if suffix not in PICTURE_SUFFIXES and suffix != ".txt")
    ignored = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common(5))
    if not images:
        only = f" (only {ignored})" if ignored else ""
        raise FeatcacheError(f"{root} holds no pictures{only}; give a folder of pictures, or a table file.")
    if ignored:
        progress.note(f"Ignoring files in {root} that are not pictures by their suffix: {ignored}.")

    folders = [image.rpartition("/")[0] for image in images]
    meaning = _meanings(root, set(folders))
    columns = {"image": images, "label": [meaning[f][0] for f in folders], "split": [meaning[f][1] for f in folders]}
    columns |= _sidecars(root, images, [file for file in files if file[-4:].lower() == ".txt"], progress)
    return pd.DataFrame(
        {name: cells for name, cells in columns.items() if any(cells)}, index=range(1, len(images) + 1), dtype=str
    )


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    """The files' paths below `folder`. Links are followed, except those back to a folder `above`."""
    if (real := folder.resolve()) in above:
        return
    for entry in list(os.scandir(folder)):
        if entry.name.startswith(".") or entry.name.lower() in _LITTER:
            continue
        if not entry.name.isascii() and re.search("[\ud800-\udfff]", entry.name):
            raise FeatcacheError(f"The name {entry.path!a} is not valid Unicode; rename it.")
        if entry.is_dir():
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name


def _meanings(root: Path, folders: set[str]) -> dict[str, tuple[str, str]]:
    """Each folder's (label, split). Splits are a whole level of split names, so a class may be called "train"."""
    paths = {folder: [*folder.split("/"), ""] for folder in folders}
    tops = {parts[0] for parts in paths.values()} - {""}
    splits = {top for top in tops if split_named(top)}
    if splits == tops:
        return {folder: (parts[1], parts[0]) for folder, parts in paths.items()}
    if len(splits) > 1 or any(parts[0] in splits and parts[1] for parts in paths.values()):
        raise FeatcacheError(
            f"{root} holds the split folder {min(splits)!r} beside {min(tops - splits)!r}, which is not one; "
            "move that away, or give the folder that holds only the splits or only the classes."
        )
    # Read as classes, seg_train/cat and seg_test/cat would be the labels "seg_train" and "seg_test".
    parents = {parts[0] for parts in paths.values() if parts[1]}
    hinted = {split: top for top in sorted(parents) for word in re.split(r"[\W_]", top) if (split := split_named(word))}
    if len(names := sorted(set(hinted.values()))) > 1:
        raise FeatcacheError(
            f"{root} holds {names[0]!r} and {names[1]!r}, which seem to be splits; "
            "rename them to train, val or test, or give a table file."
        )
    seconds = {folder: split_named(parts[1]) for folder, parts in paths.items() if parts[0]}
    by_class = all(seconds.values())
    if not by_class and len(set(seconds.values()) - {None}) > 1:
        stray = min(folder for folder, split in seconds.items() if not split)
        raise FeatcacheError(
            f"{root} has split folders inside its classes, but the pictures of {stray!r} are in none; "
            "move them into one, or away."
        )
    return {folder: (parts[0], parts[1] if by_class else "") for folder, parts in paths.items()}


def _sidecars(root: Path, images: list[str], notes: list[str], progress: Progress) -> dict[str, list[str]]:
    """A `words` or a `text` column from x.txt or x.jpg.txt beside x.jpg, or none."""
    by_stem = {note[:-4]: note for note in notes}
    beside = [by_stem.get(image) or by_stem.get(image.rpartition(".")[0]) for image in images]
    if not any(beside):
        return {}
    texts = [read_text(root / note).strip() if note else "" for note in beside]
    if any("|" in text for text in texts):
        return {"words": ["|".join(text.splitlines()) for text in texts]}
    lists = [re.split(r"[\n,;]", text) for text in texts]
    entries = [entry for listed in lists if len(listed) > 1 for entry in listed]
    if sum(len(entry.split()) <= 3 for entry in entries) > 0.9 * len(entries):
        progress.note(f"The .txt files in {root} list words, by line or by comma.")
        return {"words": ["|".join(listed) for listed in lists]}
    return {"text": [" ".join(text.split()) for text in texts]}
