"""Decides whether each folder on an image's path is a class, a split or a mere container."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache

from featcache.data.tables.listing import DERIVED, is_archive, split_named, split_within
from featcache.errors import FeatcacheError

_HOLDER_WORDS = r"(?:jpeg)?images?|imgs?|photos|pictures|pics|jpe?gs?|pngs?|data(?:set)?|files|frames|shards?"
_HOLDER = re.compile(rf"(?<![a-z])(?:{_HOLDER_WORDS})(?![a-z])")
_UNLABELLED = re.compile(
    r"[\W_]*(?:un|no|not|to)[\W_]*(?:labels?|labell?ed|sorted|annotated)[\W_]*(?:images|data|set)?"
)
_DERIVED_FOLDER = re.compile(rf"(?i)(?:.*[ _-])?(?:{DERIVED})")
_DERIVED_FILE = re.compile(rf"(?i)[ _.-](?:{DERIVED})(?:[ _-]?\d+)?$|^(?:{DERIVED})[ _-]")


def are_containers(names: Collection[str]) -> bool:
    """Whether sibling folders merely hold files and are not classes, like `images` or `images_part_1` and `_2`."""
    lowered = [name.lower() for name in names]
    if len(lowered) == 1 and split_named(lowered[0]):
        return True
    rests = {re.sub(r"[\W\d_]|part|batch", "", _HOLDER.sub("", name)) for name in lowered}
    return all(map(_HOLDER.search, lowered)) and len(rests) == 1 and (len(lowered) > 1 or rests <= {"", "all", "raw"})


def derived_images(images: list[str]) -> set[str]:
    """Return the masks and thumbnails among `images`. A folder `mask` beside `no_mask` is a class, and is kept."""
    stems, below = defaultdict(set), defaultdict(set)
    for image in images:
        folder, _, name = image.rpartition("/")
        stems[folder].add(name.rpartition(".")[0])
    for folder in stems:
        parts = folder.split("/")
        for depth, part in enumerate(parts):
            below["/".join(parts[:depth])].add(part)

    @lru_cache(None)
    def is_derived(folder: str) -> bool:
        parent, _, name = folder.rpartition("/")
        if parent and is_derived(parent):
            return True
        if not _DERIVED_FOLDER.fullmatch(name):
            return False
        if parent and parent in stems and not split_named(parent):  # inside a class, beside its images
            return True
        siblings = {other for other in below[parent] if other and not _DERIVED_FOLDER.fullmatch(other)}
        if siblings and (are_containers(siblings) or all(map(split_named, siblings)) or below[folder] & siblings):
            return True
        if not name.lower().endswith("mask") and _DERIVED_FILE.sub("", name) in siblings:  # `cat_masks` beside `cat`
            return True
        # Otherwise, most of its files must be named after images in the parent folder, or in several class folders.
        own = {_DERIVED_FILE.sub("", stem) for stem in stems.get(folder, ())}
        classes = [stems.get(f"{parent}/{other}".lstrip("/"), set()) for other in siblings]
        are_distinct = len(classes) > 1 and sum(map(len, classes)) == len(set().union(*classes))
        originals = stems.get(parent, set()).union(*(classes if are_distinct else ()))
        has_originals = parent in stems or sum(bool(own & some) for some in classes) > 1
        return has_originals and 2 * len(own & originals) > len(own)

    found = set()
    for image in images:
        folder, _, name = image.rpartition("/")
        original, marked = _DERIVED_FILE.subn("", name.rpartition(".")[0])
        if is_derived(folder) or (marked and original in stems[folder]):
            found.add(image)
    return found


def folder_roles(folders: set[str], name: str) -> dict[str, tuple[str, str]]:
    """Map each folder to its (label, split). `name` is the source's name in messages.

    A level counts as splits only if all its folders have split names, so one class may be called "train".
    """
    paths = _unwrapped({folder: _parts(folder) for folder in folders}, splits_too=False)
    found = {f: ("", "") for f, parts in paths.items() if not parts or _UNLABELLED.fullmatch(parts[0].lower())}
    paths = {folder: parts for folder, parts in paths.items() if folder not in found}
    tops = {parts[0] for parts in paths.values()}
    splits = {top for top in tops if split_named(top)}
    if splits == tops:
        return found | _within_splits(paths)
    if len(splits) == 1 and len(tops) == 2 and re.fullmatch(r"(?i)test\d", numbered := min(tops - splits)):
        return found | _within_splits({f: ["test", *p[1:]] if p[0] == numbered else p for f, p in paths.items()})
    nested = {parts[0] for parts in paths.values() if parts[1:] and not are_containers(parts[1:2])}
    if len(splits) > 1 or splits & nested:
        raise FeatcacheError(
            f"{name} holds the split folder {min(splits)!r} beside {min(tops - splits)!r}, which is not one; "
            "move that away, or give the folder that holds only the splits or only the classes."
        )
    if len(tops) > 2:  # a test or val folder beside the classes holds unlabelled images
        unlabelled = {top for top in tops if split_named(top) == "test" or top.lower() in ("val", "validation")}
        found |= {folder: ("", "") for folder, parts in paths.items() if parts[0] in unlabelled}
        paths = {folder: parts for folder, parts in paths.items() if folder not in found}
    # Read as classes, seg_train/cat and seg_test/cat would be the labels "seg_train" and "seg_test".
    hinted = {split_within(top): top for top in sorted(nested) if split_within(top)}
    if len(names := sorted(hinted.values())) > 1:
        raise FeatcacheError(
            f"{name} holds {names[0]!r} and {names[1]!r}, which seem to be splits; "
            "rename them to train, val or test, or give a table file."
        )
    seconds = {folder: split_named(parts[1]) if parts[1:] else None for folder, parts in paths.items()}
    by_class = all(seconds.values())
    if not by_class and len(set(seconds.values()) - {None}) > 1:
        stray = min(folder for folder, split in seconds.items() if not split)
        raise FeatcacheError(
            f"{name} has split folders inside its classes, but the images of {stray!r} are in none; "
            "move them into one, or away."
        )
    return found | {folder: (parts[0], parts[1] if by_class else "") for folder, parts in paths.items()}


def _parts(folder: str) -> list[str]:
    """Return the folders of a path. An archive and the folders above it are replaced by the split that they name."""
    parts = folder.split("/") if folder else []
    at = next((at for at, part in enumerate(parts) if is_archive(part)), None)
    if at is None:
        return parts
    split = split_within("/".join(parts[: at + 1]))
    return [split, *parts[at + 1 :]] if split else parts[at + 1 :]


def _unwrapped(paths: dict[str, list[str]], splits_too: bool) -> dict[str, list[str]]:
    """Strip the leading levels of the paths for as long as those are mere containers."""
    while tops := {parts[0] for parts in paths.values() if parts and not _UNLABELLED.fullmatch(parts[0].lower())}:
        if not are_containers(tops) or (not splits_too and any(map(split_named, tops))):
            break
        paths = {folder: parts[1:] if parts and parts[0] in tops else parts for folder, parts in paths.items()}
    return paths


def _within_splits(paths: dict[str, list[str]]) -> dict[str, tuple[str, str]]:
    by_split: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for folder, parts in paths.items():
        by_split[parts[0]][folder] = parts[1:]
    training = {parts[1] for parts in paths.values() if parts[1:] and split_named(parts[0]) == "train"}
    classes = training if len(training) > 1 and not are_containers(training) else set()
    found = {}
    for split, inner in by_split.items():
        tops = {parts[0] for parts in inner.values() if parts}
        if not tops & classes:
            inner = _unwrapped(inner, splits_too=True)
        for folder, parts in inner.items():
            label = parts[0] if parts else ""
            found[folder] = "" if _UNLABELLED.fullmatch(label.lower()) else label, split
    return found
