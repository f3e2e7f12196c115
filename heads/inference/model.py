"""A trained head taken from a run, which predicts on cached rows or on new images. It needs no words."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch

from featcache.data.readers.musti import read_musti, write_musti
from featcache.data.readers.reading import read_table
from featcache.data.tables.table import SPLITS, Table
from featcache.devices import choose_device
from featcache.encoders import CustomBackbone
from featcache.errors import FeatcacheError, unknown
from featcache.progress import Progress
from featcache.store import Cache, open_cache

from ..base import Head
from ..config import validated
from ..data.captioned import as_read_for
from ..data.inputs import read_rows
from ..exporting import export_onnx
from ..registry import HEADS, HeadName, find_head
from ..runs import Run, open_run
from ..runs.record import Result
from ..runs.run import FINAL
from ..runs.run_rows import refuse_other_imports, run_splits, trained_final
from ..training.galleries import similarities
from ..training.validation import score_rows
from .abstaining import KEEP_KNOWN, UNREADABLE, Abstainer
from .head_weights import changed_description, load_head
from .listed_images import listed_images
from .run_encoders import RunEncoders
from .sides import new_images, new_texts

ROWS_AT_ONCE = 65_536


def load_model(
    run: str | Path | Run,
    variant: str | None = None,
    *,
    head: HeadName | None = None,
    device: str = "auto",
    backbones: CustomBackbone | Sequence[CustomBackbone] = (),
    download: bool = False,
    final: bool = True,
) -> "Model":
    """Load a run's `variant`. The default is `auto`, unless there is none or another is clearly better on validation.

    A run holds no code, so a head of your own must be given again as `head`, and a module of your own as
    `backbones`. A model that has no short name and is not on this machine is fetched only with `download`.
    If the variant has a final head, that is loaded; `final=False` loads the one that was scored.
    """
    run = run if isinstance(run, Run) else open_run(run)
    result, task = run.variant(variant), run.record.task
    if result.own_head and head is None:
        raise FeatcacheError(
            f"The variant {result.name!r} is a head from outside featcache, and a run holds no code; "
            "give the head's file with --head."
        )
    if not result.own_head and result.head not in HEADS[task.family]:  # never a file that the run names
        raise unknown("head", result.head, HEADS[task.family])
    entry = find_head(head or result.head, task)
    if not result.own_head and entry.kind is not HEADS[task.family][result.head]:
        raise FeatcacheError(
            f"The variant {result.name!r} is not of the head {entry.name}; choose one that is with --variant."
        )
    if entry.file and result.head_file and entry.file != result.head_file:
        raise FeatcacheError(
            f"{head} has changed since {result.name!r} was trained; give the file as it was then, or train again."
        )
    kind, chosen, folder = entry.kind, choose_device(device)[0], run.folder(result)
    result = result if final else replace(result, final=None)
    folder, checksum = (folder / FINAL, result.final.checksum) if result.final else (folder, result.checksum)
    loaded = load_head(kind, validated(kind.Config, result.config, "setting"), folder, chosen, checksum)
    # Format 1 has no checksum of head.json, but run.json repeats the task, classes and backbones to check.
    problem, own = loaded.problem, set(loaded.problem.classes)
    recorded = task, tuple(name for name in run.record.classes if name in own), tuple(result.backbones)
    if (problem.task, problem.classes, problem.backbones) != recorded:
        raise changed_description(folder)
    return Model(run, result, loaded, chosen, backbones, download)


@dataclass(frozen=True)
class Model:
    run: Run
    variant: Result
    """It has a `final` only if `head` is that one."""
    head: Head
    device: torch.device
    custom: CustomBackbone | Sequence[CustomBackbone] = ()
    download: bool = False

    def __repr__(self) -> str:
        return f"<Model {self.variant.name} of {self.run.path}>"

    @cached_property
    def encoders(self) -> RunEncoders:
        return RunEncoders(self.run, self.variant, self.head.problem, self.device, self.custom, self.download)

    def predict(
        self,
        data: Any = None,
        *,
        cache: str | Path | Cache | None = None,
        split: str | None = None,
        scores: bool = False,
        max_error: float | None = None,
        none_of_these: bool = False,
        keep_known: float | None = None,
        root: str | Path | None = None,
        progress: Progress = Progress(),
    ) -> pd.DataFrame:
        """Predict for `data` or for the rows of a `cache`, whose `split` is then the one that the run trained with.

        `data` is an image file, a folder, a table, a data frame, a PIL image, or a list of paths and PIL images.

        The rows keep their order, and have `image`, `text` for pairs, `prediction`, and with `scores` a probability
        for each class. An image that cannot be read keeps its row, with no prediction. A fine-tuned variant encodes
        a cache's images again, from `root` if they have moved, unless the cache has its encoders' features.

        With `max_error`, at most that share of the answers is wrong, and the other rows are "unsure". With
        `none_of_these`, an image unlike all training images is "none of these", while a share `keep_known` of the known
        ones is not (0.95 by default). Either adds the columns `status` and `guess`: see docs/in-use.md.
        """
        if (data is None) == (cache is None):
            raise FeatcacheError("Give either images to predict for, or --cache, but not both.")
        if split is not None and split not in SPLITS:
            raise unknown("split", split, SPLITS)
        keep_known = KEEP_KNOWN if none_of_these and keep_known is None else keep_known
        abstainer = self._abstainer(max_error, keep_known, progress)
        predict = partial(self._predict, with_scores=scores, abstainer=abstainer, progress=progress)
        if cache is not None:
            cache = cache if isinstance(cache, Cache) else open_cache(cache)
            self.encoders.refuse_other_task(cache)
            cache = as_read_for(self.head.problem.task, cache)
            if split is not None:
                frame = cache.index.table.assign(split=self._splits(cache, split, progress))
                cache = Cache(cache.path, replace(cache.index, table=frame))
            if usable := self.encoders.features_in(cache):
                return predict(usable, split)
            files = cache.index.rows["file"].tolist()
            table = Table(cache.index.table, cache.task, Path(root or cache.root).absolute(), files)
            return predict(self.encoders.extract(table, split, progress, cache), None)
        with TemporaryDirectory(prefix="featcache-", ignore_cleanup_errors=True) as folder:
            if isinstance(data, str | os.PathLike | pd.DataFrame):
                source = data if isinstance(data, pd.DataFrame) else Path(data)
                data = self.run.read_table(source, root, progress=progress)
            elif not isinstance(data, Table):
                data = listed_images(data, self.head.problem.task, Path(root or ".").absolute(), Path(folder))
            return predict(self.encoders.extract(data, split, progress), None)

    def similarity(
        self, images: Any, texts: Any, *, root: str | Path | None = None, progress: Progress = Progress()
    ) -> np.ndarray:
        """[images, texts] the head's score of every pair; higher is a better match. For YES and NO it is the logit.

        `images` are paths or PIL images. What the run's cache holds is not encoded again.
        """
        if not self.head.problem.task.paired:
            raise FeatcacheError("This run is for classification, so it cannot read texts; use `predict`.")
        self.encoders.refuse_imported()
        known, held = self.encoders.known, self.encoders.own_cache()
        columns = new_texts(self.head, known, texts, held, self.device, progress)
        rows = new_images(self.head, known, images, Path(root or "."), held, self.device, progress)
        return similarities(rows, columns)[rows.item_of][:, columns.item_of].cpu().numpy()

    def submit(
        self, source: str | Path, out: str | Path, *, root: Path | None = None, progress: Progress = Progress()
    ) -> pd.DataFrame:
        """Predict for a MUSTI file, write it again as `out` with the labels filled in, and return the predictions."""
        source, out = Path(source), Path(out)
        if not self.head.problem.task.paired or self.head.problem.task.ranks:
            raise FeatcacheError(f"A MUSTI submission needs a run on pairs; end {out} in .csv or .jsonl instead.")
        table = read_table(source, root=root, task="pairs", progress=progress)
        if (pairs := read_musti(source)[1]) is None:
            raise FeatcacheError(f"{source} is not MUSTI's JSON, so it has no submission; end {out} in .csv or .jsonl.")
        if len(pairs) != len(table.frame):
            raise FeatcacheError(f"{source} has empty pairs, which cannot be answered; delete them.")
        if out.exists() and out.samefile(source):
            raise FeatcacheError(f"The submission would overwrite its own source, {source}; give it another name.")
        frame = self.predict(table, progress=progress)
        if unread := (frame["prediction"] == "").sum():
            progress.warn(f"A submission must answer every pair, so the {unread:,} unread pairs get NO.")
        write_musti(source, frame["prediction"].replace("", "NO").tolist(), out)
        return frame

    def export(self, out: str | Path, *, progress: Progress = Progress()) -> None:
        """Write the backbones and the head as one ONNX file, which runs without torch. See docs/export.md."""
        export_onnx(self.head, self.variant.kept.threshold, self.encoders, Path(out), progress)

    def _abstainer(self, max_error: float | None, keep_known: float | None, progress: Progress) -> Abstainer | None:
        if max_error is None and keep_known is None:
            return None
        stored = (self.variant.final or self.variant).abstention
        refitted = self.variant.final is not None or self.run.record.validation != "given"
        return Abstainer(self.run.path, stored, self.head.problem, max_error, keep_known, refitted, progress)

    def _splits(self, cache: Cache, asked: str, progress: Progress) -> pd.Series:
        """Each row's split for this head. The rows that trained a final head are no longer its val or test rows."""
        before = run_splits(self.run, cache)
        if self.variant.final is None:
            return before
        splits = run_splits(self.run, cache, final=True)
        if moved := ((before == asked) & (splits != asked)).sum():
            fix = "--no-final predicts them with the head that was scored"
            if not (splits == asked).any():
                raise FeatcacheError(f"The final head trained on all {moved:,} {asked} rows; {fix}.")
            progress.warn(f"{moved:,} {asked} rows are left out, as the final head trained on them; {fix}.")
        return splits

    def _described(self) -> str:
        task, kept, final = self.head.problem.task, self.variant.kept, self.variant.final
        text = self.variant.name
        text += f", seed {kept.seed}" if len({repeat.seed for repeat in self.variant.repeats}) > 1 else ""
        text += f", as fitted again on all {final.rows:,} labelled {task.unit}" if final else ""
        if kept.val is None:
            return text
        text += ". Before that final fit it" if final else ", which"
        text += f" scored {100 * kept.val:.1f} on validation"
        if task.exclusive or task.ranks:
            return text
        return f"{text} with the threshold {kept.threshold:.3g} that was chosen there"

    def _predict(
        self, cache: Cache, split: str | None, with_scores: bool, abstainer: Abstainer | None, progress: Progress
    ) -> pd.DataFrame:
        problem = self.head.problem
        self.encoders.refuse_other_features(cache)
        refuse_other_imports(self.run, cache, problem.backbones)
        progress.note(f"Predicting with {self._described()}.")
        whole = cache.index.table
        wanted = whole[whole["split"] == split] if split else whole
        places = whole.index.difference(cache.failures.index)
        usable = cache.table[places.isin(wanted.index)]
        if usable.empty:
            raise FeatcacheError(f"The run has no usable {split} rows in {cache.path}; choose another --split.")
        if unread := len(wanted) - len(usable):
            progress.warn(f"{unread:,} rows have no prediction, as their images could not be read.")
        if self.variant.final and (seen := trained_final(self.run, cache, usable).sum()):
            progress.warn(
                f"The final head trained on {seen:,} of these {len(usable):,} rows, so its agreement with their labels "
                "is no test score; --no-final predicts with the head that was scored."
            )
        parts = (usable.iloc[start : start + ROWS_AT_ONCE] for start in range(0, len(usable), ROWS_AT_ONCE))
        inputs = (read_rows(cache, part, problem.backbones, problem.sizes, self.device) for part in parts)
        logits = np.concatenate(list(map(partial(score_rows, self.head), inputs)))

        margins = logits - self.variant.kept.threshold
        columns: dict[str, Any] = {"prediction": problem.task.written(margins, problem.classes)}
        if abstainer:
            columns = abstainer.columns(cache, usable.index.to_numpy(), margins, columns["prediction"], with_scores)
        if with_scores:
            exact = logits.astype(float)  # float32 would round confident rows into ties
            columns |= {f"score:{name}": p for name, p in problem.task.probabilities(exact, problem.classes).items()}
        frame = wanted[problem.task.inputs]
        unanswered = {"prediction": "", "status": UNREADABLE, "guess": ""}
        return frame.join(pd.DataFrame(columns, places[usable.index])).fillna(unanswered).reset_index(drop=True)
