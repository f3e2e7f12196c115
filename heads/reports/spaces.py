"""A t-SNE of a few classes in each of the spaces that a head offers through `report_spaces`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from sklearn.manifold import TSNE

from featcache.data.tables.name_lists import multi_hot
from featcache.errors import FeatcacheError, unknown
from featcache.store import Cache

from ..inference.model import Model, load_model
from ..registry import HeadName, find_head
from ..runs.charts import Chart, Figure, Series
from .chart_layout import COLOURS
from .evidence import Contender, Evidence
from .mistakes import confusions

MOST_ROWS = 75
"""Of each class, among the scored rows and among the others."""
FEWEST_ROWS = 5


def spaces(evidence: Evidence, cache: Cache, names: Sequence[str] = (), head: HeadName | None = None) -> Figure:
    """For a variant of `head`, or else of a built-in head: the one that the report was asked to show, or the best that
    has the real words and the most spaces.
    """
    record = evidence.record
    if len(names) > len(COLOURS):
        raise FeatcacheError(f"A t-SNE of {len(names)} classes cannot be read; choose up to {len(COLOURS)}.")
    for name in set(names) - set(record.classes):
        raise unknown("class", name, record.classes)
    if not (frozen := [contender for contender in evidence.with_spaces if contender.result.tuning is None]):
        raise FeatcacheError("The variants to draw are fine-tuned, and the cache has the features from before that.")
    wanted = find_head(head, record.task).name if head else None

    def preference(contender: Contender) -> tuple[bool, bool, bool, bool, int]:
        result, real_words = contender.result, contender.result.config.get("words", "real") == "real"
        named = evidence.named and contender is evidence.winner
        return result.head == wanted, not result.own_head, named, real_words, len(result.spaces)

    contender = max(frozen, key=preference)
    model = load_model(evidence.run, contender.name, head=head, final=False)  # the dots must be rows that it never saw
    classes = [record.classes.index(name) for name in names] or _confused_pair(contender)
    frame = _rows(evidence, cache, [record.classes[number] for number in classes])
    charts = []
    for title, (rows, vectors) in representations(model, cache, frame).items():
        if len(rows) < FEWEST_ROWS or not np.ptp(vectors, axis=0).any():
            continue
        points = TSNE(perplexity=min(30, len(rows) / 4), max_iter=500, random_state=0).fit_transform(vectors)
        series = []
        for scored in (False, True):
            for place, number in enumerate(classes):
                chosen = ((rows["class"] == place) & (rows["scored"] == scored)).to_numpy()
                name = f"{record.classes[number]} ({record.groups[number]}, {record.counts[number]:,} training rows)"
                x, y, tips = points[chosen, 0], points[chosen, 1], rows["image"][chosen].tolist()
                series.append(Series("dots" if scored else "rings", x, y, name * scored, place, tips))
        charts.append(Chart(title, series))
    if not charts:
        raise FeatcacheError("These classes have too few rows of their own to draw; choose others with --class.")
    caption = (
        f"A t-SNE of each space of {contender.name}. Dots are scored rows. Rings are the cache's other rows, which are "
        "mostly training rows and so separate more easily. A space that is computed from a row's own words shows only "
        "the rows that have some. Distances between clusters mean little."
    )
    return Figure(charts, caption, (208, 226))


@torch.no_grad()
def representations(model: Model, cache: Cache, frame: pd.DataFrame) -> dict[str, tuple[pd.DataFrame, np.ndarray]]:
    """For each space that the variant has, the rows that lie in it and their vectors [rows, width]."""
    batch = model.head.prepare_batch(next(model.encoders.inputs(cache, frame).batches(len(frame))))
    words = multi_hot(frame["words"], model.head.problem.vocabulary)
    batch = replace(batch, words=torch.from_numpy(words).to(batch.image))
    vectors = {title: embed(batch).cpu().numpy() for title, embed in model.head.report_spaces().items()}
    finite = {title: np.isfinite(values).all(1) for title, values in vectors.items()}
    return {title: (frame[rows], vectors[title][rows]) for title, rows in finite.items()}


def _confused_pair(contender: Contender) -> list[int]:
    """A head class and a tail class that are confused; or else any confused pair; or else the largest and smallest."""
    record = contender.evidence.record
    counts, groups = np.array(record.counts), np.array(record.groups)
    pairs = [sorted(pair, key=lambda n: -counts[n]) for pair in confusions(contender)[["true", "given"]].to_numpy()]
    trained = np.flatnonzero(counts)
    pairs.append([trained[counts[trained].argmax()], trained[::-1][counts[trained][::-1].argmin()]])
    pairs = [pair for pair in pairs if counts[pair].all()]
    pair = next((pair for pair in pairs if groups[pair].tolist() == ["head", "tail"]), pairs[0])
    return list(dict.fromkeys(map(int, pair)))


def _rows(evidence: Evidence, cache: Cache, names: list[str]) -> pd.DataFrame:
    """The cache's rows that have exactly one of the classes, with its place as `class`, and whether `scored`."""
    frame = cache.table[["image", "label", "words"]]
    # The run may have been given other labels than the cache has, and it keeps those of the rows that it scored.
    labels = dict(zip(evidence.rows["image"].str.replace("\\", "/"), evidence.rows["label"], strict=True))
    scored = frame["image"].str.replace("\\", "/").map(labels)
    has = multi_hot(scored.fillna(frame["label"]).astype(str), names)
    frame = frame.assign(scored=scored.notna(), **{"class": has.argmax(1)})[has.sum(1) == 1]
    if frame.empty:
        raise FeatcacheError(f"The cache {cache.path} has no rows of these classes; choose others with --class.")
    return frame.sample(frac=1, random_state=0).groupby(["class", "scored"]).head(MOST_ROWS)
