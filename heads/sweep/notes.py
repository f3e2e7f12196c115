"""The notes under a run's table: how it was validated, and whatever a reader should know before trusting it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from featcache.data.tables.name_lists import in_order
from featcache.store.index import COPY

from ..data.outliers import WILD
from ..data.study import Study
from ..runs import result_tables
from ..runs.record import Result
from .scoring import Scorer
from .variants import Variant


def on_variants(study: Study, variants: Sequence[Variant], results: Sequence[Result], chosen: str) -> Iterator[str]:
    """Which variant is best, which failed, and which best values lie at the edge of their grid."""
    trained = {result.name: result for result in results if result.failure is None}
    rivals = [result for result in trained.values() if result.size == trained[chosen].size]
    if len(rivals) > 1 and study.folds:
        if (best := result_tables.best(rivals).name) == chosen:
            yield f"Best on validation, and used by predict: {best}."
        else:
            yield f"Best on validation: {best}. It is not clearly ahead of {chosen}, which predict uses."
    yield from (f"{result.name} failed: {result.failure}." for result in results if result.failure)
    yield from _on_tuning(study, variants, trained)
    if any(result.tuned for result in results):
        yield "Tuned values were chosen on the validation rows, which flatters the Val of those rows a little."
    if study.size and study.folds:
        yield "Only the training rows are drawn. Every size and draw has all of the validation rows."
    if study.folds:
        yield from _on_edges(variants, trained)


def _on_edges(variants: Sequence[Variant], trained: Mapping[str, Result]) -> Iterator[str]:
    families: dict[str, list[Variant]] = defaultdict(list)
    for variant in variants:
        families[variant.family + (f"/{variant.size}" if variant.size else "")].append(variant)
    edges: dict[tuple[str, float, str], list[str]] = defaultdict(list)
    for family, grid in families.items():
        scored = [each for each in grid if each.row in trained and each.tuned_to == trained[each.row].tuned]
        winner = max(scored, key=lambda variant: result_tables.on_validation(trained[variant.row]), default=None)
        if winner is None:
            continue
        for key, value in winner.swept.items():
            tried = {variant.swept[key] for variant in grid if type(variant.swept.get(key)) in (int, float)}
            if value and len(tried) > 1 + (key in winner.tuned) and value in (min(tried), max(tried)):
                edges[key, value, "lower" if value == min(tried) else "higher"].append(family)
    for (key, value, side), names in edges.items():
        yield f"The best {key} for {', '.join(names)}, {value:g}, is at the edge of its grid; try {side} values."


def _on_tuning(study: Study, variants: Sequence[Variant], trained: Mapping[str, Result]) -> Iterator[str]:
    """Where `auto` on fine-tuned features lacked the rows or the features that it wants."""
    if not study.folds and any(result.tuning and result.name == "auto-tuned" for result in trained.values()):
        yield "No row can show whether auto-tuned is better, so predict uses it only if --variant names it."
    for variant in (variant for variant in variants if variant.borrows and variant.name in trained):
        given = variant.head.kind, variant.config, variant.backbones
        tuned = [record for record in study.encoders(*given) if study.is_tuned(record)]
        if tuned and not study.untuned(variant.backbones, study.texts_read(*given)):
            fix = "extract its untuned form into this cache too, with the same --layers"
            yield (
                f"{variant.name} weighed its parts on rows that {tuned[0].name} has learned, which can cost accuracy; "
                f"{fix if tuned[0].untuned else 'fine-tune it again, so that it names its untuned form'}."
            )


def on_scoring(study: Study, scorer: Scorer, results: Sequence[Result], splits: int) -> Iterator[str]:
    """Which rows were validated and scored on, and whether any of them leak from the training rows."""
    if splits > 1:
        yield f"The test scores cover {splits} splits. Val, the stored heads and the other notes are the first split's."
    refit = f"the heads were then fitted on all {len(study.training):,} training rows"
    if study.validated_on == "hold-out":
        yield f"There are no validation rows, so Val comes from {len(study.validation):,} held-out rows; {refit}."
    elif study.validated_on == "folds":
        yield f"Val comes from {len(study.folds)} folds of the train and val rows; {refit}."
    elif study.validated_on == "none":
        yield "There are no validation rows, and no training row can be held out, so nothing was chosen."
    if not len(scorer.frame):
        yield "No test row has a label either, so nothing was scored."
    elif not len(study.test):
        yield "No test row has a label, so these scores come from the validation rows, on which choices were made."
    bounded = any(result.scores["all"].low is not None for result in results if "all" in result.scores)
    if len(scorer.frame) and splits == 1 and not bounded:
        groups = f"{scorer.group_count:,} in all"
        yield f"The scored rows form too few independent groups ({groups}, or in some class) for any interval."
    shared = "a group or a text" if study.task.paired else "an image, a near copy or a subject"
    if seen := (~scorer.unseen).sum():
        yield (
            f"{seen:,} of the {len(scorer.frame):,} scored rows share {shared} with a training or validation row, "
            "which inflates the scores; the Unseen column leaves them out."
        )
    if len(study.test) and (leaked := sum(study.seen(*study.parts(fold)[::-1]).sum() for fold in study.folds)):
        yield f"Val is inflated by {leaked:,} validation rows that share {shared} with a training row."


def _relabelled(study: Study) -> int:
    """How many held-out rows an edited table gives another label, where it keeps most of them as they were."""
    if not study.edited or study.task.paired:
        return 0
    labels = pd.concat([study.validation, study.test])["label"]
    before = study.cache.table["label"].iloc[labels.index]
    changed = (in_order(labels).to_numpy() != in_order(before).to_numpy())[(before != "").to_numpy()]
    return int(changed.sum()) * bool(2 * changed.sum() < len(changed))


def on_data(study: Study, scorer: Scorer, held_out: Mapping[str, str]) -> Iterator[str]:
    """The rows and classes that were altered, left out or never checked."""
    if study.cache.index.manifest.has_images and COPY not in study.cache.index.rows:
        yield "This cache was never searched for near copies, which may leak; run `featcache extract` on it again."
    if study.tamed:
        yield (
            f"The features of {len(study.tamed):,} training rows, such as {next(iter(study.tamed))}, are over {WILD} "
            "times as far from the centre as is usual, and were scaled down for training; check how they were made."
        )
    if aside := len(study.cache.failures):
        yield f"{aside:,} rows were set aside at extraction and are in no score; `featcache inspect` lists them."
    if changed := _relabelled(study):
        yield (
            f"{changed:,} validation or test rows have another label than in the cache. If a model suggested those "
            "labels, they flatter the scores, and the error rate of --max-error does not hold."
        )
    classes = np.array(scorer.classes, object)
    if len(untrained := classes[scorer.counts == 0]) and not study.task.ranks:
        yield f"Classes with no training rows are never scored right: {len(untrained):,}, such as {untrained[0]!r}."
    if len(scorer.frame) and len(unscored := classes[(scorer.counts > 0) & ~scorer.truth.any(0)]):
        yield f"Classes with no scored rows are in no score: {len(unscored):,}, such as {unscored[0]!r}."
    yield from (f"Rows whose {column} is {value!r} were held out of training." for column, value in held_out.items())
