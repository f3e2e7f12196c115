"""`search`: the images of a cache that best fit a text or resemble an image, or the texts that best fit an image."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.data.archives import is_file
from featcache.data.tables.listing import is_image
from featcache.devices import choose_device
from featcache.errors import FeatcacheError
from featcache.extraction.known_encoders import KnownEncoders
from featcache.extraction.query_encoders import query_encoders
from featcache.progress import Progress
from featcache.store import Cache, open_cache

from ..base import Head
from ..batch import Problem
from ..config import Config
from ..models.matchers.retrievers import CosineRetriever
from ..runs import Run
from ..training.galleries import SHORTLIST, Side, scored_blocks
from .model import Model, load_model
from .sides import cached_images, new_images, new_texts

PAIR_SHORTLIST = 200
"""A head for YES and NO pairs has no embeddings of its own, so it scores this many of the towers' best results."""


class _Gallery(NamedTuple):
    side: Side
    rows: pd.DataFrame
    """One for each item."""


class _Row(NamedTuple):
    """An image of the cache as the query. Its file is not needed."""

    position: int


def search(
    cache: str | Path | Cache, query: Any, *, top: int = 10, texts: bool = False, **options: Any
) -> pd.DataFrame:
    """Search a cache once. The `options` are those of `Searcher`, which is quicker for many queries."""
    return Searcher(cache, **options).search(query, top=top, texts=texts)


class Searcher:
    """Searches one cache, with a backbone's cosine or with a trained `run`. The first query loads what it needs."""

    def __init__(
        self,
        cache: str | Path | Cache,
        run: str | Path | Run | Model | None = None,
        *,
        backbone: str | None = None,
        device: str = "auto",
        progress: Progress = Progress(),
    ) -> None:
        if run is not None and backbone is not None:
            raise FeatcacheError("A run has its own backbones; give either --run or --backbone.")
        self.cache, self._progress = cache if isinstance(cache, Cache) else open_cache(cache), progress
        self._model = run if run is None or isinstance(run, Model) else load_model(run, device=device)
        self._device = self._model.device if self._model else choose_device(device)[0]
        self._head = self._model.head if self._model else self._cosine(backbone)
        self._encoders: dict[bool, KnownEncoders] = {}

    def search(self, query: Any, *, top: int = 10, texts: bool = False) -> pd.DataFrame:
        """The `top` images, the best first, each with its `score` and its first row of the table.

        `query` is a text, a PIL image or an image's path. With `texts`, an image finds the table's texts instead.
        """
        if top < 1:
            raise FeatcacheError(f"Cannot show the top {top} results; give --top a number from 1.")
        image, held = self._as_image(query), [self.cache]
        if image is None and texts:
            raise FeatcacheError(f"--texts finds the texts for an image, and {query!r} is no image file; give one.")
        if (image is None or texts) and not self._head.problem.task.paired:
            raise FeatcacheError("This run is for classification, so it cannot read texts; drop --run.")
        gallery = self._texts if texts else self._images
        if image is None:
            asked = new_texts(self._head, self._known(True), [query], held, self._device, self._progress)
        elif isinstance(image, _Row):
            asked = cached_images(self._head, self._view, self._view.table.loc[[image.position]], self._device)
        else:
            asked = new_images(self._head, self._known(False), [image], Path(), held, self._device, self._progress)
        scores = self._matched(asked, gallery.side, top) if image is None or texts else self._looks @ _looks(asked)[0]
        best = scores.cpu().topk(min(top, len(scores)))
        found = gallery.rows.iloc[best.indices.numpy()].reset_index(drop=True)
        first = ["text", "image"] if texts else ["image", "text"]
        shown = [*first, *([] if self.cache.task.paired else ["label"]), "split"]
        return found[shown].assign(score=best.values.numpy())[["score", *shown]]

    def _matched(self, asked: Side, gallery: Side, top: int) -> Tensor:
        problem = self._head.problem
        if problem.task.ranks or problem.towers:
            shortlist = max(top, SHORTLIST if problem.task.ranks else PAIR_SHORTLIST)
            [(_, scores)] = scored_blocks(asked, gallery, shortlist)
            return scores[0]
        every = torch.arange(len(gallery), device=self._device)
        return gallery.pair_scores(every, asked, torch.zeros_like(every))

    def _as_image(self, query: Any) -> Any:
        """The image that the query stands for, or None if it is a text. A name from the cache's table will do too."""
        if not isinstance(query, str | os.PathLike):
            return query
        name = os.fspath(query)
        if isinstance(query, str) and not is_image(name):
            return None
        imported = any(self._view.encoder(each).source is None for each in self._head.problem.backbones)
        exists = is_file(Path(name).expanduser().absolute())
        if (imported or not exists) and len(rows := self._view.table.index[self._view.table["image"] == name]):
            return _Row(rows[0])
        if exists:
            return query
        if isinstance(query, str) and re.search(r"\s", name) and not re.search(r"[/\\]", name):
            self._progress.warn(f"There is no image {name}, so it is searched for as a text.")
            return None
        raise FeatcacheError(f"There is no image {name}; check the path, or leave off its suffix to search for a text.")

    def _cosine(self, asked: str | None) -> Head:
        records = [self.cache.encoder(name) for name in ([asked] if asked else self.cache.backbones)]
        record = next((each for each in records if each.has_tower), records[0])
        if len(records) > 1:
            why = "the first backbone" + " with a text tower" * record.has_tower
            self._progress.note(f"Searching with {record.name}, {why}; --backbone picks another.")
        names, widths = (record.name,), (record.width,)
        sizes = {f"text:{record.name}": record.width}
        problem = Problem("retrieval", "mean-recall", ("YES",), (0,), 0, names, widths, sizes=sizes, towers=names)  # type: ignore[arg-type]
        return CosineRetriever(Config(), problem)

    def _known(self, text: bool) -> KnownEncoders:
        if self._model:
            if not text:
                self._model.encoders.refuse_imported()
            return self._model.encoders.known
        if text not in self._encoders:
            name = self._head.problem.backbones[0]
            self._encoders[text] = query_encoders(self.cache, name, str(self._device), tower=text)
        return self._encoders[text]

    @cached_property
    def _view(self) -> Cache:
        return self._model.encoders.images_of(self.cache, self._progress) if self._model else self.cache

    @cached_property
    def _images(self) -> _Gallery:
        cache = self._view
        places = cache.table.index[~pd.Index(cache.image_keys).duplicated()]
        side = cached_images(self._head, cache, cache.table.loc[places], self._device)
        return _Gallery(side, cache.table.loc[places])

    @cached_property
    def _looks(self) -> Tensor:
        return _looks(self._images.side)

    @cached_property
    def _texts(self) -> _Gallery:
        rows = self.cache.table[self.cache.table["text"] != ""].drop_duplicates("text")
        if rows.empty:
            raise FeatcacheError(f"The cache {self.cache.path} has no texts to search; drop --texts.")
        side = new_texts(self._head, self._known(True), rows["text"], [self.cache], self._device, self._progress)
        return _Gallery(side, rows)


def _looks(images: Side) -> Tensor:
    """[images, width] unit vectors, by which images are compared with each other."""
    head = images.head
    return images.embedded(lambda batch: F.normalize(head.likeness(batch)))
