"""The CMLTNet paper's Figure 4: a t-SNE of a few classes in each of the head's five spaces."""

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
from ..models.classifiers.cmltnet import CMLTNet
from .charts import COLOURS, Chart, Figure, Series
from .evidence import Contender, Evidence
from .mistakes import confusions

MOST_ROWS = 75
"""Of each class, among the scored rows and among the others."""
FEWEST_ROWS = 5
WHOLE = {"words": "real", "branch": "fused"}


def spaces(evidence: Evidence, cache: Cache, names: Sequence[str] = ()) -> Figure:
    """For the best CMLTNet of the run that has all its branches and the real words."""
    record = evidence.record
    frozen = [contender for contender in evidence.ours(["cmltnet"]) if contender.result.tuning is None]
    if not frozen:
        raise FeatcacheError("This run's CMLTNet is fine-tuned, and the cache has its features from before that.")
    contender = max(frozen, key=lambda c: [c.result.config.get(key) == value for key, value in WHOLE.items()])
    classes = [record.classes.index(name) for name in names] or _confused_pair(contender)
    frame = _rows(evidence, cache, [record.classes[number] for number in classes])
    charts = []
    for title, (rows, vectors) in representations(load_model(evidence.run, contender.name), cache, frame).items():
        if len(rows) < FEWEST_ROWS or not np.ptp(vectors, axis=0).any():
            continue
        points = TSNE(perplexity=min(30, len(rows) / 4), max_iter=500, random_state=0).fit_transform(vectors)
        series = []
        for scored in (False, True):
            for place, number in enumerate(classes):
                chosen = ((rows["class"] == place) & (rows["scored"] == scored)).to_numpy()
                name = f"{record.classes[number]} ({record.groups[number]}, {record.counts[number]:,} training rows)"
                x, y, tips = points[chosen, 0], points[chosen, 1], rows["image"][chosen].tolist()
                series.append(Series("dots" if scored else "rings", name * scored, COLOURS[place], x, y, tips))
        charts.append(Chart(title, series))
    if not charts:
        raise FeatcacheError("These classes have too few rows of their own to draw; choose others with --class.")
    caption = (
        f"t-SNE of {contender.name}'s spaces. Dots are scored rows. Rings are the cache's other rows, mostly ones that "
        "the head learned from, which part more easily. The semantic space is read from a row's own words, and shows "
        "only rows that have some; the others come from the image. Distances between clusters mean little."
    )
    return Figure("spaces", caption, charts, (194, 194))


def check_classes(evidence: Evidence, names: Sequence[str]) -> None:
    if names and not evidence.ours(["cmltnet"]):
        raise FeatcacheError("--class chooses the classes of CMLTNet's t-SNE, and this run has no CMLTNet; drop it.")
    if len(names) > len(COLOURS):
        raise FeatcacheError(f"A t-SNE of {len(names)} classes cannot be read; choose up to {len(COLOURS)}.")
    for name in set(names) - set(evidence.record.classes):
        raise unknown("class", name, evidence.record.classes)


@torch.no_grad()
def representations(model: Model, cache: Cache, frame: pd.DataFrame) -> dict[str, tuple[pd.DataFrame, np.ndarray]]:
    """For each space that the variant has, the rows that lie in it and their vectors [rows, width]."""
    head = model.head
    assert isinstance(head, CMLTNet)
    words = multi_hot(frame["words"], head.problem.vocabulary)
    batch = head.standardise(next(model.encoders.inputs(cache, frame).batches(len(frame))))
    vectors = {
        "Visual": batch.image,
        "Semantic": head.semantic(replace(batch, words=torch.from_numpy(words).to(batch.image))),
        "Aligned": head.align_image(batch.image),
    }
    if head.config.branch != "align":
        vectors["Inferred"] = head.embedding(head.top_words(batch))
    if head.config.branch == "fused":
        vectors["Fused"] = head.fused(head.branches(batch))
    shown = {title: np.flatnonzero(words.any(1) | (title != "Semantic")) for title in vectors}
    return {title: (frame.iloc[shown[title]], values.cpu().numpy()[shown[title]]) for title, values in vectors.items()}


def _confused_pair(contender: Contender) -> list[int]:
    """As in the paper, a head class and a tail class that are confused; failing that, the nearest thing to it."""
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
    scored = frame["image"].str.replace("\\", "/").map(_labels(evidence.rows))
    has = multi_hot(scored.fillna(frame["label"]).astype(str), names)
    frame = frame.assign(scored=scored.notna(), **{"class": has.argmax(1)})[has.sum(1) == 1]
    if frame.empty:
        raise FeatcacheError(f"The cache {cache.path} has no rows of these classes; choose others with --class.")
    return frame.sample(frac=1, random_state=0).groupby(["class", "scored"]).head(MOST_ROWS)


def _labels(rows: pd.DataFrame) -> dict[str, str]:
    return dict(zip(rows["image"].str.replace("\\", "/"), rows["label"], strict=True))
