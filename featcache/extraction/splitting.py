"""Splitting a table as it enters a cache.

Rows keep the splits that the cache remembers, and the user is told about copies and leaks.
"""

from dataclasses import replace
from itertools import compress

import numpy as np
import pandas as pd

from featcache.data.groups.linking import linked_by_text
from featcache.data.groups.splits import SHARE, assign_splits, splits_to_keep
from featcache.data.groups.subjects import DECLINED, subject_columns
from featcache.data.tables.table import Table
from featcache.errors import FeatcacheError
from featcache.progress import Progress
from featcache.store.index import Index, Manifest, no_former
from featcache.store.row_groups import image_groups, row_groups
from featcache.store.shards import among


def with_remembered_group(table: Table, earlier: Index | None) -> Table:
    """`table` with its group column. If none is given, a cache keeps the one that it was given before."""
    stated = table.group or (earlier.manifest.group if earlier else None)
    if stated not in (None, DECLINED, *table.frame.columns):
        raise FeatcacheError(
            f"The cache groups its rows by the column {stated!r}, which this table lacks; add it, or give "
            f"--column group=NAME or --column group={DECLINED}."
        )
    return replace(table, group=stated)


def split_index(
    manifest: Manifest, table: Table, rows: pd.DataFrame, earlier: Index | None, progress: Progress | None
) -> Index:
    """The index of a table, with a split for each usable row.

    A row stays put if it was renamed, if its file changed, and if it left the table and came back.
    """
    if earlier and earlier.manifest.task.ranks and earlier.manifest.own_split and not table.task.paired:
        earlier = None  # the images had no classes until now, so their split took no account of any
    previous, frame = _stored_splits(table, rows, earlier), table.frame
    stored = rows["picture"].map(previous).fillna("") if previous else pd.Series("", rows.index)
    borrowed = (frame["split"] == "train") & (stored == "val")
    if earlier is None or earlier.manifest.val_from_train is False or (frame["split"] == "val").any():
        borrowed[:] = False
    frame = frame.assign(split=frame["split"].mask(borrowed, "val"))

    usable = (rows["reason"] == "").to_numpy()
    part = replace(table, frame=frame[usable].reset_index(drop=True), files=list(compress(table.files, usable)))
    images = image_groups(manifest, rows[usable])
    groups = row_groups(images, part.frame, table.group)
    image_keys = rows["picture"][usable].reset_index(drop=True)
    if progress:
        subject_columns(part.frame, table.group, progress)
        _tell_of_copies(part.frame, image_keys, images, progress)
    is_open = (part.frame["split"] == "").to_numpy()
    dealt = linked_by_text(groups, part.frame, table.task, [SHARE, SHARE]) if is_open.any() else groups
    part = assign_splits(part, image_keys.tolist(), dealt, previous=previous, progress=progress or _Quiet())
    if progress:
        _tell_of_leaks(part, groups, is_open & (stored[usable] != "").to_numpy(), progress)

    splits = frame["split"].where(frame["split"] != "", stored)  # a row that is set aside keeps its place
    splits[usable] = part.frame["split"].array
    manifest = replace(manifest, group=table.group, reading=table.options, val_from_train=bool(borrowed.any()))
    manifest = replace(manifest, implied_labels=table.implied_labels)
    unsplit = (table.frame["split"][frame["label"] != ""] == "").all()
    manifest = replace(manifest, own_split=bool(unsplit and (not previous or (earlier and earlier.manifest.own_split))))
    return Index(manifest, frame.assign(split=splits), rows, _former(frame, rows, earlier))


class _Quiet(Progress):
    def note(self, message: str) -> None:
        pass


def _placed(index: Index) -> pd.DataFrame:
    """The `picture`, `image` and `split` of every labelled row that a cache has or once had."""
    rows = index.table[["image", "split"]].assign(picture=index.rows["picture"])
    rows = rows[(index.table["label"] != "") & (rows["split"] != "") & (rows["picture"] != "")]
    return pd.concat([index.former, rows], ignore_index=True) if len(index.former) else rows


def _stored_splits(table: Table, rows: pd.DataFrame, earlier: Index | None) -> dict[str, str]:
    """The stored split for each image key. A file whose content has changed keeps its split under its new key."""
    if earlier is None:
        return {}
    placed, previous = _placed(earlier).assign(label="known"), {}
    if not rows["picture"].equals(earlier.rows["picture"]):
        now = rows["picture"].set_axis(table.frame["image"])
        previous = splits_to_keep(placed, placed["image"].map(now[~now.index.duplicated()]).fillna("").tolist())
    previous |= splits_to_keep(placed, placed["picture"].tolist())
    previous.pop("", None)
    return previous


def _former(frame: pd.DataFrame, rows: pd.DataFrame, earlier: Index | None) -> pd.DataFrame:
    """The rows whose split must be remembered, as they have left the table or lost their labels."""
    if earlier is None:
        return no_former()
    placed = _placed(earlier)
    gone = placed[~among(placed["picture"], rows["picture"][frame["label"] != ""])]
    return gone[["picture", "image", "split"]].drop_duplicates().reset_index(drop=True)


def _tell_of_copies(frame: pd.DataFrame, image_keys: pd.Series, images: np.ndarray, progress: Progress) -> None:
    if images.max() + 1 == len(images):
        return
    rows = frame[["image", "label"]].assign(group=images, picture=image_keys)
    files = rows.drop_duplicates("image")
    if len(copies := files[files["group"].duplicated(keep=False)]):
        first, second = copies["image"][copies["group"] == copies["group"].iloc[0]].iloc[:2]
        progress.note(
            f"{len(copies):,} images are copies or near copies of others, such as {first} and {second}; "
            f"they form {copies['group'].nunique():,} groups."
        )
    single = files[(files["label"] != "") & ~files["image"].isin(rows["image"][rows["image"].duplicated()])]
    labelled = single.drop_duplicates(["picture", "label"])
    if len(twins := labelled[labelled["picture"].duplicated(keep=False)]):
        named = twins[twins["picture"] == twins["picture"].iloc[0]].iloc[:2]
        example = " and ".join(f"{image} ({label})" for image, label in named[["image", "label"]].to_numpy())
        progress.warn(
            f"{twins['picture'].nunique():,} images appear under different labels, such as {example}, which are the "
            "same file. All rows are kept; if the labels belong together, write one row and join them by |."
        )


def _tell_of_leaks(table: Table, groups: np.ndarray, stored: np.ndarray, progress: Progress) -> None:
    split = table.frame["split"]
    leaked, texts = np.isin(groups, groups[split == "train"]), table.frame["text"]
    leaked |= among(texts, texts[split == "train"]) if table.task.paired else False
    leaked &= ((split != "train") & (table.frame["label"] != "")).to_numpy()
    if leaked.any():
        counts = " and ".join(f"{count:,} {name}" for name, count in split[leaked].value_counts().items())
        shared = "a group or a text" if table.task.paired else "an image, a near copy or a subject"
        kept = " The stored split is kept, and --replace makes a new one." * bool(stored[leaked].any())
        progress.warn(
            f"{counts} rows share {shared} with a training row, such as {table.frame['image'][leaked].iloc[0]}. "
            f"Runs count them, and score the other test rows apart, as Unseen.{kept}"
        )
