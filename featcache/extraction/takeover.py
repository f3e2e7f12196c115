"""How a new table takes the place of the one that a cache holds."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from featcache.data.tables.table import Table
from featcache.errors import FeatcacheError
from featcache.store.index import HOME, IMPORTED, Index
from featcache.store.shards import among


def cache_folder(cache: str | Path | None, data: str | Path | pd.DataFrame | Table) -> Path:
    """`cache` if given; else `cache/birds-table` for `birds/table.csv`, and `cache/birds` for the folder `birds`."""
    if cache is not None:
        return Path(cache).expanduser()
    if isinstance(data, pd.DataFrame | Table):
        return HOME / "table"
    path = Path(data).expanduser().resolve()
    name = path.name if path.is_dir() else f"{path.parent.name}-{path.stem}"
    return HOME / (re.sub(r"[^\w.-]+", "-", name).strip(".-") or "table")


def overlap(rows: pd.DataFrame, root: Path, earlier: Index) -> tuple[np.ndarray, np.ndarray]:
    """Which new rows the cache has, and which of the cache's rows are in the new table.

    Rows are matched by the content of their images, or else by their paths.
    """
    old = earlier.rows
    known, before = among(rows["picture"], old["picture"]), among(old["picture"], rows["picture"])
    if not earlier.manifest.has_images or earlier.manifest.root == str(root):
        known, before = known | among(rows["file"], old["file"]), before | among(old["file"], rows["file"])
    return known, before


def refuse_takeover(cache: Path, earlier: Index, known: np.ndarray, known_before: np.ndarray) -> None:
    """Refuse a table that neither mostly contains the cache's nor is mostly contained in it.

    `known` says which new rows the cache has, and `known_before` which of the cache's rows the new table has.
    """
    if max(known.mean(), known_before.mean()) < 0.5:
        raise FeatcacheError(
            f"The cache {cache} holds another table (only {known.sum():,} of these {len(known):,} rows are among its "
            f"{len(earlier.table):,}); give another --cache, or --replace to take this one over."
        )


def by_image(earlier: Index, column: str, images: pd.Series) -> pd.Series:
    """A column of the earlier rows, joined to new rows by `image`; missing where that is unknown or ambiguous."""
    if images.equals(earlier.table["image"]):
        return earlier.rows[column]
    pairs = pd.DataFrame({"image": earlier.table["image"], "value": earlier.rows[column]}).drop_duplicates()
    return images.map(pairs.drop_duplicates("image", keep=False).set_index("image")["value"])


def imported_keys(cache: Path, earlier: Index, name: str, images: pd.Series) -> pd.Series:
    """For each row of a new table, the key of its vector among features that were imported earlier.

    Imported features cannot be computed, so every row must have one.
    """
    keys = by_image(earlier, IMPORTED + name, images)
    if keys.isna().any():
        raise FeatcacheError(
            f"The features {name!r} imported into {cache} have no one vector for {keys.isna().sum():,} of these rows, "
            f"such as {images[keys.isna()].iloc[0]!r}; import them again for this table, or drop them with --replace."
        )
    return keys
