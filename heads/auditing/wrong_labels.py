"""Judging labels: left-out logits, the probability of each true label, and then the same with the labels corrected.

Training and validation rows are judged without any test label. Test rows are judged afterwards, by a fit on all rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.data.tables.name_lists import count_names, in_order, multi_hot
from featcache.data.tables.table import NO_LABELS
from featcache.progress import Progress
from featcache.store import Cache
from featcache.tasks import Task

from ..data.study import Names
from ..models.classifiers.auto.examples import chunk_rows
from .label_noise import FlippedLabels, Noise, SwappedLabels
from .left_out import GROUP, LeftOutAuto, fit_left_out

LIKELY = 0.5
"""A label is suspect if it is wrong with more than this probability."""
LEAST_LEARNED, LEAST_GIVEN = 0.05, 0.01
"""A corrected label drops the classes below the first probability. It keeps the second of the given label, so that no
class loses all its rows."""


@dataclass(frozen=True)
class Verdicts:
    """What is believed of some labelled rows."""

    classes: list[str]
    truth: Tensor
    """[rows, classes] the probability of each true label, given the image and the label."""
    wrong: Tensor
    """[rows] the probability that the given label is wrong."""
    noise: Noise


@dataclass(frozen=True)
class Opinions:
    rows: pd.DataFrame
    """For every row: `wrong_label`, `suggested_label`, `looks_like`, and whether a label is `unjudged`."""
    unlabelled: Tensor
    """[unlabelled rows, classes] the probability of each class."""
    counts: Tensor
    """[classes] the rows of each class outside test, after correction."""

    @property
    def suspect(self) -> np.ndarray:
        """[rows] true where the label is probably wrong."""
        return ((self.rows["wrong_label"] > LIKELY) & ~self.rows["unjudged"]).to_numpy()


@dataclass(frozen=True)
class Judge:
    cache: Cache
    task: Task
    backbones: Names
    progress: Progress

    def opinions(self, frame: pd.DataFrame) -> Opinions:
        """`frame` is indexed by position in the cache, and has the column `GROUP`."""
        labelled, is_test = (frame["label"] != "").to_numpy(), (frame["split"] == "test").to_numpy()
        known, tests = labelled & ~is_test, labelled & is_test
        labels = frame["label"].reset_index(drop=True)
        rows = pd.DataFrame({"wrong_label": np.nan, "suggested_label": labels, "looks_like": "", "unjudged": False})
        probabilities, counts, earlier = torch.ones(int((~labelled).sum()), 1), torch.zeros(1), None
        has_known, has_tests = self._can_judge(frame[known]), tests.any() and self._can_judge(frame[labelled])
        if has_known and frame[GROUP][known].nunique() == 1:
            self.progress.warn("All labelled rows outside test are one group, so each is judged by the others of it.")
        with self.progress.bar("Judging labels", 2 * has_known + int(has_tests)) as advance:
            if has_known:
                earlier, head = self._judge(frame[known], advance)
                _fill(rows, known, self._columns(earlier))
                counts = earlier.truth.sum(0)
                if not labelled.all():
                    probabilities = earlier.noise.probabilities(head.new_logits(self.cache, frame[~labelled])).float()
                    rows.loc[~labelled, "looks_like"] = self._written(probabilities, earlier.classes)
                del head
            if has_tests:
                columns = self._columns(self._judge_tests(frame[labelled], earlier))
                _fill(rows, tests, columns[is_test[labelled]])
                advance(1)
        for column in ("suggested_label", "looks_like"):  # the same labels in another order are no change
            rows[column] = rows[column].mask(in_order(rows[column]) == in_order(labels), labels)
        # A held-out label that follows the model would flatter its scores, and void the promise of `--max-error`.
        rows["suggested_label"] = rows["suggested_label"].where(frame["split"].to_numpy() == "train", labels)
        return Opinions(rows, probabilities, counts)

    def _can_judge(self, rows: pd.DataFrame) -> bool:
        """Whether there is a choice of labels, and another image to learn it from."""
        images = len(np.unique(self.cache.copies[rows.index]))
        return images > 1 and len(count_names(rows["label"])) > self.task.exclusive

    def _judge(self, rows: pd.DataFrame, advance: Callable[[int], None]) -> tuple[Verdicts, LeftOutAuto]:
        """The mean of two verdicts: from a fit to the given labels, and from one to the labels as that corrects them.

        The first fit is misled by the wrong labels of other rows. The second is less so, but is too lenient when there
        are many, since a row's label has had a say in how its neighbours were corrected.
        """
        (classes, given), everything = _given(rows), torch.arange(len(rows))
        first = self._fit(rows, classes, given, given.float(), everything)[0]
        advance(1)
        second, head = self._fit(rows, classes, given, self._corrected(first), everything)
        advance(1)
        return replace(second, truth=(first.truth + second.truth) / 2, wrong=(first.wrong + second.wrong) / 2), head

    def _judge_tests(self, rows: pd.DataFrame, earlier: Verdicts | None) -> Verdicts:
        """Judge the test rows among `rows`. The others help with their labels as the `earlier` verdicts correct them.

        Test rows get a noise rate of their own, since they are often the cleaner part.
        """
        (classes, given), is_test = _given(rows), torch.tensor((rows["split"] == "test").to_numpy())
        labels = given.float()
        if earlier:
            labels[(~is_test).nonzero(), [classes.index(name) for name in earlier.classes]] = self._corrected(earlier)
        return self._fit(rows, classes, given, labels, is_test.nonzero()[:, 0], earlier.noise if earlier else None)[0]

    def _fit(
        self,
        rows: pd.DataFrame,
        classes: list[str],
        given: Tensor,
        labels: Tensor,
        judged: Tensor,
        earlier: Noise | None = None,
    ) -> tuple[Verdicts, LeftOutAuto]:
        """The base learners learn `labels`. Their weights and the noise are then fitted in turn, as in EM."""
        head = fit_left_out(self.cache, rows, self.task, self.backbones, labels)
        example, label = head.examples.of_rows()[(cells := given.nonzero())[:, 0]], cells[:, 1]
        groups = head.examples.groups.count(example, label, len(classes))
        model = SwappedLabels if self.task.exclusive else FlippedLabels
        for _ in range(2):
            noise = model(head.left_out_logits(labels), given, groups)
            noise.fit(judged, earlier.values if earlier else None)
            verdicts = Verdicts(classes, *noise.posterior(), noise)
            labels = labels.index_copy(0, judged, self._corrected(verdicts)[judged])
        return verdicts, head

    def _corrected(self, verdicts: Verdicts) -> Tensor:
        labels = verdicts.truth.where(verdicts.truth >= LEAST_LEARNED, 0).maximum(LEAST_GIVEN * verdicts.noise.given)
        return F.normalize(labels, p=1) if self.task.exclusive else labels

    def _columns(self, verdicts: Verdicts) -> pd.DataFrame:
        noise, classes = verdicts.noise, verdicts.classes
        judged = noise.judged(noise.given)
        # A single label gives way to the likeliest other class, even if the doubt is spread over several.
        changed = verdicts.truth.where(~noise.given, -1) if self.task.exclusive else verdicts.truth
        suggested = changed.where(((verdicts.wrong > LIKELY) & judged)[:, None], noise.given)
        parts = noise.logits.split(chunk_rows(len(classes)))
        return pd.DataFrame(
            {
                "wrong_label": verdicts.wrong.numpy(),
                "suggested_label": self._written(suggested, classes),
                "looks_like": [cell for part in parts for cell in self._written(noise.probabilities(part), classes)],
                "unjudged": ~judged.numpy(),
            }
        )

    def _written(self, probabilities: Tensor, classes: list[str]) -> list[str]:
        """The likeliest labels, as they are written in a table."""
        return [cell or NO_LABELS for cell in self.task.written(probabilities.numpy() - LIKELY, classes)]


def _given(rows: pd.DataFrame) -> tuple[list[str], Tensor]:
    classes = count_names(rows["label"]).index.tolist()
    return classes, torch.from_numpy(multi_hot(rows["label"], classes))


def _fill(rows: pd.DataFrame, chosen: np.ndarray, columns: pd.DataFrame) -> None:
    for name in columns:
        rows.loc[chosen, name] = columns[name].to_numpy()
