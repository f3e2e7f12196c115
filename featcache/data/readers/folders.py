"""Folders of images, whose paths and sidecar files give the labels and the splits."""

from collections import Counter
from dataclasses import replace

import pandas as pd

from featcache.data.readers import sidecars
from featcache.data.readers.layouts import derived_images, folder_roles
from featcache.data.tables.assembling import assemble
from featcache.data.tables.listing import is_image
from featcache.data.tables.source import Rows, Source
from featcache.data.tables.table import Table
from featcache.errors import FeatcacheError


def class_folders(source: Source) -> Table:
    images = [file for file in source.files if is_image(file)]
    suffixes = ("." + file.rpartition("/")[2].rpartition(".")[2].lower() for file in source.files if not is_image(file))
    others = Counter(suffix for suffix in suffixes if not images or suffix not in sidecars.SUFFIXES)
    ignored = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common(5))
    if not images:
        only = f" (only {ignored})" if ignored else ""
        raise FeatcacheError(f"{source.name} holds no images{only}; give a folder of images, or a table file.")
    if ignored:
        source.progress.note(f"Ignoring files in {source.name} that are not images by their suffix: {ignored}.")
    cells = folder_cells(source, images)
    if source.task is None and len(classes := set(cells.get("label", [])) - {""}) == 1 and not source.declines_labels:
        raise FeatcacheError(
            f"{source.name} has one class folder, {classes.pop()!r}; give the folder that directly holds the classes, "
            "the images' own folder if they have none, or a table file."
        )
    declined = {"label": "none"} if source.declines_labels else {}
    rows = Rows(cells.drop(columns=list(declined), errors="ignore"), cells["image"], source.path, named_classes=True)
    table = assemble(rows, replace(source, renames=declined), source.path)
    table.frame["image"] = table.files  # restores leading spaces, which here are part of the file's name
    return table


def folder_cells(source: Source, images: list[str]) -> pd.DataFrame:
    """Return a row, numbered from 1, for each image that is not a mask or thumbnail. Empty columns are left out."""
    if derived := derived_images(images):
        source.progress.note(
            f"Leaving out {len(derived):,} masks or thumbnails in {source.name}, such as {min(derived)}."
        )
        images = [image for image in images if image not in derived]
    folders = [image.rpartition("/")[0] for image in images]
    roles = folder_roles(set(folders), source.name)
    columns = {"image": images, "label": [roles[f][0] for f in folders], "split": [roles[f][1] for f in folders]}
    beside = sidecars.sidecar_columns(source, images)
    if 2 * sum(map(bool, beside.get("label", ()))) <= sum(map(bool, columns["label"])):
        beside.pop("label", None)  # a few files left by another tool must not override the class folders
    columns |= beside
    return pd.DataFrame(
        {name: cells for name, cells in columns.items() if any(cells)}, index=range(1, len(images) + 1), dtype=str
    )
