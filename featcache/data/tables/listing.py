"""Lists the files in a folder or an archive, and recognises images, archives and splits by their names."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from featcache.data import archives
from featcache.errors import FeatcacheError

IMAGE_SUFFIXES = tuple(
    ".avif .bmp .dcm .gif .heic .heif .hif .j2k .jfif .jp2 .jpe .jpeg .jpg .mpo .pbm .pcx .pgm .png .pnm .ppm "  # noqa: SIM905
    ".psd .qoi .tga .tif .tiff .webp".split()
)
IMAGE_SUFFIX = rf"\.(?:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})"
"""A pattern, to be matched without regard to case."""
DERIVED = r"masks?|thumb(?:nail)?s?|segs?|segmentations?|ground[ _-]?truths?|gt|annotations?|labels|trimaps?|previews?"
"""A pattern for the names of folders and files that hold something made from the images."""
STRAY_IMAGES = 5
"""A folder of shards may have this many loose images, such as the figures of its README."""

_IGNORED = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
_SPLITS = {
    **dict.fromkeys(("train", "training", "trn", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "development"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "holdout"), "test"),
}


def is_image(file: str) -> bool:
    return file[-5:].lower().endswith(IMAGE_SUFFIXES)


def is_archive(file: str) -> bool:
    return file.lower().endswith(archives.ZIP + archives.TAR)


def split_named(name: str) -> str | None:
    """Return "train", "val" or "test" for any usual spelling, such as "Training set" or "val2017", or else None."""
    return _SPLITS.get(
        re.sub(r"(set|data|split|images|jpg|png|tif|20\d\d)$", "", re.sub(r"[\W_]", "", name.casefold()))
    )


def split_within(path: str) -> str:
    """Return the split that a path names, as in "data/train-00001-of-00004.parquet", or "" if none or several."""
    splits = {split_named(word) for word in re.split(r"[\W_]", path)} - {None}
    return (splits.pop() or "") if len(splits) == 1 else ""


def list_files(root: Path) -> list[str]:
    """Return the sorted paths below `root`, without hidden files and those that operating systems leave behind.

    If all the images of a folder are in zip or tar files, the members of those archives are listed in their place.
    """
    files = sorted(walk(root))
    if not (archive_files := [file for file in files if is_archive(file)]) or not root.is_dir():
        return files
    loose = [file for file in files if is_image(file)]
    are_shards = all(file.lower().endswith(".tar") for file in archive_files)
    if loose and not (are_shards and are_strays(loose)):
        return files
    kept = [file for file in files if not is_archive(file) and not is_image(file)]
    return sorted([*kept, *(f"{file}/{member}" for file in archive_files for member in walk(root / file))])


def are_strays(images: list[str]) -> bool:
    """Whether the images are few and all in one folder, like the figures of a README, and so are not the data."""
    return len(images) <= STRAY_IMAGES and len({image.rpartition("/")[0] for image in images}) <= 1


def walk(root: Path) -> Iterator[str]:
    """The paths below a folder or an archive, in no order."""
    names = archives.members(root)
    if names is None:
        return _walk(str(root), "", (os.path.realpath(root),))
    return (name for name in names if not any(map(_is_ignored, name.split("/"))))


def _is_ignored(name: str) -> bool:
    if not name.isascii() and re.search("[\ud800-\udfff]", name):
        raise FeatcacheError(f"The name {name!a} is not valid Unicode; rename it.")
    return name.startswith(".") or name.lower() in _IGNORED


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    """Symbolic links are followed, except those that lead back to one of the real paths in `above`."""
    for entry in list(os.scandir(folder)):
        if _is_ignored(entry.name):
            continue
        if not entry.is_dir():
            yield prefix + entry.name
            continue
        real = os.path.realpath(entry) if entry.is_symlink() else above[-1] + os.sep + entry.name
        if real not in above:
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
