"""The audit's page: its findings, and a gallery of the first few images of each."""

from pathlib import Path

import pandas as pd

from featcache.progress import Progress
from featcache.store import Cache

from ..reports.pages import render
from ..reports.reporting import thumbnails
from ..runs.result_tables import TextTable
from .audit_result import MIXED_LABELS, MIXED_SPLITS, OUTLIER, WRONG, Audit

SIGNATURE = b'<main class="featcache-audit">'
SHOWN, SETS, OF_A_SET, SWAPS = 96, 12, 6, 10
"""The most images in a gallery, sets of copies of a kind, images of a set, and rows of the table of swaps."""


def audit_page(audit: Audit, cache: Cache, root: Path, progress: Progress) -> str:
    table, suspect = audit.table, audit.having(WRONG).sort_values("wrong_label", ascending=False, kind="stable")
    galleries = {
        "wrong": suspect[suspect["split"] == "train"],
        "test": suspect[suspect["split"] != "train"],
        "outliers": audit.having(OUTLIER).sort_values("outlier", ascending=False, kind="stable"),
        "next": table.dropna(subset="label_next").sort_values("label_next"),
    }
    copies = {
        "Copies with different labels": audit.having(MIXED_LABELS),
        "Copies in different splits": audit.having(MIXED_SPLITS),
        "Other copies": table.dropna(subset="copy_set").drop(audit.having("copies").index),
    }
    sets = {title: _first_sets(rows) for title, rows in copies.items() if len(rows)}
    shown = [*(rows.head(SHOWN) for rows in galleries.values()), *(rows for some in sets.values() for rows, _ in some)]
    images = {image for rows in shown for image in rows["image"]}
    found, lack = {}, "No images are shown, as the cache has only imported features."
    if cache.index.manifest.has_images:
        found, lack = thumbnails(cache, root, images), ""
        if absent := len(images) - len(found):
            progress.warn(lack := f"{absent:,} image files are missing or changed. If they have moved, give --root.")
    return render(
        "audit.html",
        subject=f"audit of {cache.path.name}",
        findings=audit.findings,
        table_name=audit.path and audit.path.name,
        galleries={name: (list(rows.head(SHOWN).itertuples()), len(rows)) for name, rows in galleries.items()},
        copies={title: (some, copies[title]["copy_set"].nunique()) for title, some in sets.items()},
        swaps=_swaps(galleries["wrong"]),
        thumbnails=found,
        no_thumbnails=lack,
    )


def _first_sets(rows: pd.DataFrame) -> list[tuple[pd.DataFrame, int]]:
    """Some rows of each of the first sets, with the set's size. Rows that differ in label or split come first."""
    first = rows[rows["copy_set"].isin(rows["copy_set"].unique()[:SETS])]
    turns = first.groupby(["copy_set", "label", "split"]).cumcount()
    ordered = first.iloc[turns.argsort(kind="stable")]
    return [(members.head(OF_A_SET), len(members)) for _, members in ordered.groupby("copy_set")]


def _swaps(suspect: pd.DataFrame) -> TextTable:
    """The changes that are suggested more than once, which point to a confusion of the labellers."""
    counts = suspect.groupby(["label", "suggested_label"]).size().sort_values(ascending=False, kind="stable")
    common = counts[counts > 1].head(SWAPS).reset_index().astype(str)
    return TextTable(["Labelled", "Suggested", "Rows"], common.to_numpy().tolist(), names=2)
