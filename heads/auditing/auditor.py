"""`audit`: runs each check on a cache's rows, and joins the results in one table."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from featcache.data.tables.name_lists import count_names, multi_hot
from featcache.data.tables.table import NO_LABELS
from featcache.errors import FeatcacheError, unknown
from featcache.extraction.leaks import learned_by
from featcache.progress import Progress
from featcache.store import Cache, open_cache
from featcache.store.index import COPY
from featcache.store.row_groups import row_groups
from featcache.tasks import TASKS, Task
from featcache.torch_lock import taking_turns

from ..data.captioned import as_read_for
from ..data.edited_table import chosen_rows
from ..data.study import Names
from ..data.untuned import is_tuned
from .audit_files import check_output, page_beside, write_audit
from .audit_page import audit_page
from .audit_result import MIXED_LABELS, MIXED_SPLITS, OUTLIER, UNJUDGED, WRONG, Audit
from .copy_sets import copy_sets
from .distances import FAR, image_points, outlier_scores
from .left_out import GROUP
from .next_labels import next_to_label
from .wrong_labels import Judge, Opinions


@taking_turns
def audit(
    cache: str | Path | Cache,
    *,
    table: str | Path | pd.DataFrame | None = None,
    backbones: str | Sequence[str] | None = None,
    label_next: int = 50,
    out: str | Path | None = None,
    root: str | Path | None = None,
    progress: Progress = Progress(),
) -> Audit:
    """Find wrong labels, near copies and outliers, and choose `label_next` unlabelled images to label.

    `table` has edited labels or splits, as for `train_heads`. With `out`, the result's table is written to that new
    file, and a page beside it, whose images are read from `root` if they have moved. See docs/audit.md.
    """
    cache = cache if isinstance(cache, Cache) else open_cache(cache)
    if label_next < 0:
        raise FeatcacheError(f"Cannot choose {label_next} images to label next; give --label-next 0 or more.")
    if root is not None and not Path(root).expanduser().exists():
        raise FeatcacheError(f"There is no folder {root}; give --root the folder that the images have moved to.")
    if (path := None if out is None else Path(out).expanduser()) is not None:
        check_output(path, cache)
    frame, task = _rows(cache, table, progress)
    groups = row_groups(cache.copies[frame.index], frame, cache.index.manifest.group)
    chosen = _backbones(cache, frame, [backbones] if isinstance(backbones, str) else backbones or (), progress)

    opinions = Judge(cache, task, chosen, progress).opinions(frame.assign(**{GROUP: groups}))
    points = image_points(cache, frame.index.to_numpy(), chosen)
    distances = outlier_scores(points, _members(frame, opinions), groups)
    tested = np.isin(groups, groups[(frame["label"] != "") & (frame["split"] == "test")])  # these could never train
    ranks = _ranks(frame, opinions, points, cache.copies[frame.index], (distances > FAR) | tested, label_next)
    result = Audit(_table(cache, frame, opinions, distances, ranks, groups, progress))
    if path is not None:
        result = replace(result, path=path, page=page_beside(path))
        page = audit_page(result, cache, Path(root or cache.root).expanduser(), progress)
        write_audit(path, result.table, page, cache, progress)
    return result


def _rows(cache: Cache, table: str | Path | pd.DataFrame | None, progress: Progress) -> tuple[pd.DataFrame, Task]:
    frame, task = chosen_rows(cache, table, progress)
    if task.ranks:  # its images have no labels to judge, but copies, outliers and what to label next still apply
        frame = as_read_for(task := TASKS["single"], cache).table.loc[frame.index.unique()].drop_duplicates("image")
    if task.paired:
        raise FeatcacheError(
            f"The cache {cache.path} pairs images with texts, and an audit judges class labels; "
            "give it a cache of a single-label or multi-label table."
        )
    if cache.index.manifest.has_images and COPY not in cache.index.rows:
        progress.warn(f"The cache {cache.path} is too old to know of near copies; run `featcache extract` on it again.")
    return frame, task


def _backbones(cache: Cache, frame: pd.DataFrame, asked: Sequence[str], progress: Progress) -> Names:
    """Those that were `asked` for, or all but the fine-tuned ones, which would repeat the labels that they learned."""
    for name in set(asked) - set(cache.backbones):
        raise unknown("cached backbone", name, cache.backbones)
    names, images = list(dict.fromkeys(asked or cache.backbones)), cache.image_keys[frame.index[frame["label"] != ""]]
    records = (replace(record, learned=tuple(learned_by(record))) for record in map(cache.encoder, names))
    tuned = [record.name for record in records if is_tuned(record, images)]
    if tuned and (asked or tuned == names):
        raise FeatcacheError(
            f"The backbone {tuned[0]!r} was fine-tuned on these labels, so it would confirm the wrong ones too; "
            "audit with a backbone that was not, after extracting one if the cache has none."
        )
    if tuned:
        progress.note(f"Leaving out {' and '.join(tuned)}, as fine-tuning has taught it these labels, right or wrong.")
    if len(kept := tuple(name for name in names if name not in tuned)) > 1 and not asked:
        progress.note(f"Joining the cache's backbones, {' and '.join(kept)}; --backbone picks among them.")
    return kept


def _members(frame: pd.DataFrame, opinions: Opinions) -> Tensor:
    """[rows, classes] the rows outside test whose labels are not suspect. Without any, all rows are one class."""
    labels = frame["label"].where((frame["split"] != "test") & ~opinions.suspect, "")
    if (labels == "").all():
        return torch.ones(len(frame), 1, dtype=torch.bool)
    members = torch.from_numpy(multi_hot(labels, [*count_names(labels).index, NO_LABELS]))
    return members[:, members.any(0)]


def _ranks(
    frame: pd.DataFrame, opinions: Opinions, points: Tensor, copies: np.ndarray, unfit: np.ndarray, wanted: int
) -> pd.Series:
    """Each row's place among those to label next, or NA. No `unfit` row is chosen, and no copy of an image."""
    labelled = (frame["label"] != "").to_numpy()
    candidate = ~labelled & ~unfit & ~np.isin(copies, copies[labelled]) & ~pd.Index(copies).duplicated()
    ranks = pd.Series(pd.NA, range(len(frame)), "Int64")
    if wanted and candidate.any():
        learned = points[torch.from_numpy(labelled & (frame["split"] != "test").to_numpy())]
        probabilities = opinions.unlabelled[torch.from_numpy(candidate[~labelled])]
        chosen = next_to_label(points[torch.from_numpy(candidate)], learned, probabilities, opinions.counts, wanted)
        ranks.iloc[np.flatnonzero(candidate)[chosen.numpy()]] = np.arange(len(chosen)) + 1
    return ranks


def _table(
    cache: Cache,
    frame: pd.DataFrame,
    opinions: Opinions,
    distances: np.ndarray,
    ranks: pd.Series,
    groups: np.ndarray,
    progress: Progress,
) -> pd.DataFrame:
    """The user's labels as they are, then the findings, then the user's other columns."""
    rows, judged, manifest = frame.reset_index(drop=True), opinions.rows, cache.index.manifest
    sets = copy_sets(rows, cache.copies[frame.index])
    flags = {
        WRONG: opinions.suspect,
        OUTLIER: distances > FAR,
        MIXED_LABELS: sets["mixed_labels"],
        MIXED_SPLITS: sets["mixed_splits"],
        UNJUDGED: judged["unjudged"],
    }
    # Unlabelled rows wait in test. With an empty cell they are split once they have labels, and can train.
    wanted = np.isin(groups, groups[ranks.notna()])  # a row would follow the rest of its group into test
    waiting = (rows["label"] == "") & (rows["split"] == "test") & (wanted | manifest.own_split)
    found = rows[["image", "label"]].assign(
        split=rows["split"].mask(waiting, ""),
        wrong_label=judged["wrong_label"].round(6),
        suggested_label=judged["suggested_label"],
        looks_like=judged["looks_like"],
        outlier=distances.round(2),
        copy_set=sets["copy_set"],
        label_next=ranks,
        problems=["|".join(compress(flags, row)) for row in pd.DataFrame(flags).to_numpy().tolist()],
    )
    # A column that the user has emptied must stay, or the cache's would take its place.
    filled = {name for each in (rows, cache.table) for name in each if (each[name] != "").any()}
    others = [name for name in rows if name in filled and name not in found]
    own = [] if "wrong_label" in rows else [name for name in found.columns[3:] if name in filled and name in rows]
    for name in own:  # with `wrong_label` they are an earlier audit's
        progress.warn(f"The audit has a column `{name}` too, so yours is called `{name}_` in its table.")
    return pd.concat([found, rows[others], rows[own].add_suffix("_")], axis=1)
