"""The emoji set that ships with featcache, as classes and as pairs."""

import zipfile
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd

from featcache.data.tables.table_files import write_table
from featcache.errors import FeatcacheError

MISMATCHES = 3
"""Constructed NO pairs for each YES."""


def constructed_pairs(folder: Path) -> Path:
    """Write a table of pairs for matching, and return its path.

    The YES pairs are each emoji with its English name and with its name in one other language. The NO pairs join those
    names to other emoji of the same split. Every image and every name is YES equally often, so neither alone predicts
    the label.
    """
    if (path := folder / "constructed-pairs.csv").exists():
        return path
    names = pd.read_csv(folder / "names.csv", dtype=str, keep_default_na=False).drop(columns="words")
    others = np.array(sorted(set(names["language"]) - {"en"}))
    second = others[pd.factorize(names["image"])[0] % len(others)]
    chosen = names[(names["language"] == "en") | (names["language"] == second)]
    parts = [chosen.assign(label="YES")]
    for _, group in chosen.sample(frac=1, random_state=0).groupby(["split", "language"]):
        shifted = (np.roll(group["image"].to_numpy(), shift + 1) for shift in range(MISMATCHES))
        parts += [group.assign(image=images, label="NO") for images in shifted]
    pairs = pd.concat(parts).drop_duplicates(["image", "text", "language"]).sort_index(kind="stable")
    write_table(pairs[["image", "text", "label", "language", "split"]], path)
    return path


def unpacked(folder: Path) -> Path:
    """Unpack the emoji set into `folder`. Existing files are kept, because the user may have edited the table."""
    try:
        with files("featcache").joinpath("emoji.zip").open("rb") as file, zipfile.ZipFile(file) as archive:
            archive.extractall(folder, [name for name in archive.namelist() if not (folder / name).exists()])
    except OSError as error:
        raise FeatcacheError(f"Cannot write to {folder} ({error.strerror}); choose another --folder.") from None
    return folder
