"""The figures that need nothing but the run's own folder."""

from itertools import groupby

import numpy as np

from ..runs.charts import Chart, Figure, Series
from ..runs.record import Point
from ..runs.result_tables import metric_name
from .chart_layout import COLOURS
from .evidence import Contender, Evidence
from .trust import calibration, coverage

GROUPS = {"head": 0, "medium": 2, "tail": 1}
"""The colour of each group of classes."""
MOST_CATEGORIES = 20
CURVE_POINTS = 200


def class_measure(evidence: Evidence) -> str:
    """What the run's metric is for a single class."""
    return {"map": "average precision", "macro-f1": "F1", "roc-auc": "ROC AUC"}.get(evidence.record.metric, "recall")


def class_scores(contender: Contender) -> np.ndarray:
    """[classes] in percent; NaN for a class without scored rows."""
    return 100 * np.array(contender.result.by_class, float)


def classes(evidence: Evidence) -> Figure | None:
    if evidence.record.task.outputs:  # its answers are not the classes of a table
        return None
    record, winner, rival, measure = evidence.record, evidence.winner, evidence.rival, class_measure(evidence)
    counts = np.array(record.counts, float)
    order = np.argsort(-counts, kind="stable")
    names = [record.classes[number] for number in order] if len(order) <= MOST_CATEGORIES else []

    def chart(title: str, unit: str, values: np.ndarray) -> Chart:
        series = []
        for group, colour in GROUPS.items():
            if len(places := np.flatnonzero(np.array(record.groups)[order] == group)):
                tips = [f"{record.classes[number]}: {values[number]:.5g}" for number in order[places]]
                name = f"{group} classes" if len(set(record.groups)) > 1 else ""
                series.append(Series("bars", places + (not names), values[order[places]], name, colour, tips))
        return Chart(title, series, "classes, from the most training rows to the fewest", unit, names)

    if rival is None:
        second = chart(f"Each class's {measure}", "%", class_scores(winner).round(1))
    else:
        gains = (class_scores(winner) - class_scores(rival)).round(1)
        second = chart(f"Gain of {winner.name} over {rival.name}", f"points of {measure}", gains)
    rows = np.median(evidence.truth.sum(0))
    caption = f"A typical class has {rows:,.0f} scored rows, so a single bar is far less certain than a group's score."
    return Figure([chart("Training rows of each class", "rows", counts), second], caption, (1020, 260))


def training(evidence: Evidence) -> Figure | None:
    trained = [contender for contender in _drawn(evidence) if contender.result.kept.curve]
    if not trained:
        return None

    def lines(measure: str, factor: float) -> list[Series]:
        return [
            Series("line", *_curve(contender.result.kept.curve, measure, factor), contender.name, colour)
            for contender, colour in _coloured(evidence, trained)
        ]

    epochs = "epochs, stage after stage"
    charts = [
        Chart("Training loss", lines("loss", 1), epochs, "loss"),
        Chart(f"Validation {metric_name(evidence.record)}", lines("val", 100), epochs, "%"),
    ]
    caption = "Heads and stages minimise different losses, so compare the losses' shapes and not their heights. "
    caption += "A head that is solved in closed form has no curve."
    stages = {c.name: dict.fromkeys(point.stage for point in c.result.kept.curve) for c in trained[: len(COLOURS)]}
    if staged := next((name for name in stages if len(stages[name]) > 1), None):
        caption += f" A line breaks where a stage ends; those of {staged} are {', '.join(stages[staged])}."
    return Figure(charts, caption + _shown(trained))


def precision_recall(evidence: Evidence) -> Figure | None:
    truth, series = evidence.truth[:, 0], []
    if not evidence.record.task.outputs or evidence.record.task.ranks or not truth.any():
        return None
    for contender, colour in _coloured(evidence, _drawn(evidence)):
        series.append(Series("line", *precision_curve(truth, contender.margins[:, 0]), contender.name, colour))
        if (said := contender.decisions[:, 0]).any():
            point = 100 * said[truth].mean(keepdims=True), 100 * truth[said].mean(keepdims=True)
            series.append(Series("dots", *point, "", colour, [f"{contender.name} at its threshold"]))
    caption = f"Dots mark each variant's threshold. {truth.mean():.1%} of the pairs are YES, which is the "
    caption += "precision of guessing."
    chart = Chart("Precision against recall, for YES", series, "recall (%)", "precision (%)")
    return Figure([chart], caption + _shown(_drawn(evidence)), (760, 400))


def precision_curve(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Recall and precision in percent, at up to `CURVE_POINTS` thresholds. No threshold falls between equal scores."""
    order = np.argsort(-scores, kind="stable")
    cuts = np.flatnonzero(np.append(scores[order][1:] != scores[order][:-1], True))
    hits = truth[order].cumsum()[cuts]
    chosen = np.unique(np.searchsorted(hits, np.linspace(1, hits[-1], CURVE_POINTS)))
    recall, precision = 100 * hits[chosen] / hits[-1], 100 * hits[chosen] / (cuts[chosen] + 1)
    return np.append(0, recall), np.append(precision[0], precision)


def breakdown(evidence: Evidence) -> Figure | None:
    record, values, series = evidence.record, list(evidence.winner.result.by_group), []
    if not 1 < len(values) <= MOST_CATEGORIES:
        return None
    shown = _coloured(evidence, _drawn(evidence))
    for place, (contender, colour) in enumerate(shown):
        groups = [contender.result.by_group.get(value, {}) for value in values]
        scores = np.array([100 * group["all"].mean if "all" in group else np.nan for group in groups])
        beside = 0.07 * (place - (len(shown) - 1) / 2)
        series.append(Series("dots", np.arange(len(values)) + beside, scores, contender.name, colour))
    counts = evidence.winner.result.rows_by_group
    labels = [f"{value} ({counts[value]['all']:,})" for value in values] if counts else values
    axis = f"{record.by} (scored {record.task.unit})" if counts else str(record.by)
    chart = Chart(f"Each {record.by}'s {metric_name(record)}", series, axis, "%", labels)
    return Figure([chart], _shown(_drawn(evidence)).strip(), (1020, 300))


def sizes(evidence: Evidence) -> Figure | None:
    """Each variant's score against the shots or the imbalance."""
    record, series = evidence.record, []
    if len(order := record.sizes) < 2:
        return None
    scores = {(result.stem, result.size): result.scores.get("all") for result in record.results}
    colours = {contender.result.stem: colour for contender, colour in _coloured(evidence, _drawn(evidence))}
    for stem, colour in colours.items():
        found = [scores.get((stem, size)) for size in order]
        points = np.arange(len(order)), np.array([100 * score.mean if score else np.nan for score in found])
        series += [Series("line", *points, stem, colour), Series("dots", *points, "", colour)]
    unit = "rows of each class" if record.size.startswith("shots") else "imbalance ratio"
    chart = Chart(f"Each size's {metric_name(record)}", series, unit, "%", [size.partition("=")[2] for size in order])
    return Figure([chart], "The table has each point's interval." + _shown(_drawn(evidence)), (620, 360))


FIGURES = {
    "sizes": sizes,
    "classes": classes,
    "precision-recall": precision_recall,
    "breakdown": breakdown,
    "calibration": calibration,
    "coverage": coverage,
    "training": training,
}
"""Each function returns None if its figure does not apply to the run."""


def _drawn(evidence: Evidence) -> list[Contender]:
    """All variants, unless the report was asked to set one against another."""
    return [c for c in (evidence.winner, evidence.rival) if c] if evidence.asked else evidence.ranked


def _coloured(evidence: Evidence, contenders: list[Contender]) -> list[tuple[Contender, int]]:
    """As many variants as there are colours. If the run has no more, each keeps its colour in all figures."""
    order = drawn if len(drawn := _drawn(evidence)) <= len(COLOURS) else contenders
    return [(contender, order.index(contender)) for contender in contenders[: len(COLOURS)]]


def _shown(contenders: list[Contender]) -> str:
    return f" The {len(COLOURS)} best on validation are shown." if len(contenders) > len(COLOURS) else ""


def _curve(curve: list[Point], measure: str, factor: float) -> tuple[np.ndarray, np.ndarray]:
    points: list[tuple[float, float]] = []
    before = 0
    for _, group in groupby(curve, lambda point: point.stage):
        stage = list(group)
        points += [(before + p.epoch, factor * value) for p in stage if (value := getattr(p, measure)) is not None]
        before += stage[-1].epoch
        points.append((before, np.nan))
    x, y = np.array(points).T
    return x, y
