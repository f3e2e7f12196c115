"""How far the winner's confidence can be trusted: its calibration, and its accuracy against coverage."""

import numpy as np

from ..evaluation.logistic import sigmoid
from ..evaluation.reliability import ROWS_A_BIN, Reliability
from ..evaluation.selective import least_confidence, ranked_cuts
from ..runs.charts import Chart, Figure, Series
from ..runs.held_out import HeldOut, load_arrays
from ..runs.result_tables import TextTable
from .evidence import Evidence

CURVE_POINTS = 100
RATES = (0.01, 0.02, 0.05, 0.1, 0.2)
GREY = 6


def calibration(evidence: Evidence) -> Figure | None:
    if not _applies(evidence):
        return None
    record, winner = evidence.record, evidence.winner
    if record.task.exclusive:
        probabilities, came_true = sigmoid(winner.confidence.astype(float)), ~winner.wrong
        removed = record.task.prior_removal(record.metric)
        weights = evidence.truth.sum(0)[evidence.truth.argmax(1)] ** -removed
        stated, observed = "top probability", "right"
        detail = " Rows of rare classes weigh more, as the metric's probabilities assume evener classes." * (
            removed > 0
        )
    else:
        cells = winner.decisions | bool(record.task.outputs)  # most labels are plainly absent, and would hide the rest
        probabilities = sigmoid(winner.margins[cells].astype(float) + winner.result.kept.threshold)
        came_true, weights = evidence.truth[cells], np.ones(len(probabilities))
        stated, observed = ("probability of YES", "YES") if record.task.outputs else ("label's probability", "right")
        detail = " Only the labels that were predicted count." * (not record.task.outputs)
    if len(probabilities) < 2 * ROWS_A_BIN:
        return None
    found = Reliability.of(probabilities, came_true, weights)
    x, y = 100 * found.stated, 100 * found.observed
    tips = [f"{rows:,} at {a:.1f}%: {b:.1f}% {observed}" for rows, a, b in zip(found.rows, x, y, strict=True)]
    series = [
        Series("line", [0, 100], [0, 100], "exact probabilities", GREY),
        Series("line", x, y, winner.name),
        Series("dots", x, y, tips=tips),
    ]
    caption = (
        f"The expected calibration error, the mean gap from the diagonal, is {100 * found.error:.1f} points. "
        f"Exact probabilities would show about {100 * found.noise:.1f} on this many independent rows.{detail}"
    )
    return Figure([Chart("Calibration", series, f"{stated} (%)", f"{observed} (%)")], caption, (620, 340))


def coverage(evidence: Evidence) -> Figure | None:
    if not _applies(evidence):
        return None
    record, winner = evidence.record, evidence.winner
    order, cuts = ranked_cuts(winner.confidence)
    cuts = cuts[np.unique(np.searchsorted(cuts + 1.5, np.linspace(ROWS_A_BIN, len(order), CURVE_POINTS)))]
    right = 100 * (~winner.wrong[order]).cumsum()[cuts] / (cuts + 1)
    series = [Series("line", 100 * (cuts + 1) / len(order), right, winner.name)]
    caption = f"The surest {record.task.unit} are answered first, and each counts once, whatever its class."
    if not record.task.exclusive and not record.task.outputs:
        caption += " An answer is right only if all of its labels are, and none is missing."
    chart = Chart("Accuracy against coverage", series, f"{record.task.unit} answered (%)", "answers right (%)")
    return Figure([chart], caption, (620, 340))


def error_rates(evidence: Evidence) -> TextTable | None:
    """What `predict --max-error` does to the test rows, with thresholds from the validation rows."""
    winner = evidence.winner
    if not _applies(evidence) or evidence.record.split != "test" or winner.result.abstention is None:
        return None
    held, rows = load_arrays(evidence.run.path, HeldOut, winner.result.abstention.held_out), []
    for rate in RATES:
        if (threshold := least_confidence(held.confidence, held.wrong, held.groupings, rate)) is None:
            rows.append([f"{rate:g}", "cannot be promised", "n/a"])
            continue
        answered = winner.confidence >= threshold
        wrong = f"{100 * winner.wrong[answered].mean():.1f}" if answered.any() else "n/a"
        rows.append([f"{rate:g}", f"{100 * answered.mean():.1f}", wrong])
    return TextTable(["--max-error", "Answered (%)", "Wrong answers (%)"], rows)


def _applies(evidence: Evidence) -> bool:
    enough = not evidence.record.task.ranks and len(evidence.rows) >= 2 * ROWS_A_BIN
    return enough and not np.isnan(evidence.winner.confidence).any()
