"""Encoding rows in a cache of their own under fine-tuned encoders, and reading a cache by a head's names."""

import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch

from featcache.data.images.ranges import PixelRange
from featcache.data.tables.table import Table
from featcache.encoders import Source, parse_name
from featcache.kinds import Setting
from featcache.progress import Progress
from featcache.store import Cache, EncoderRecord

from ..batch import Problem


def cached_table(cache: Cache, frame: pd.DataFrame, root: Path) -> Table:
    """The rows of `frame`, whose index holds their positions in the cache, with their images below `root`."""
    return Table(frame.reset_index(drop=True), cache.task, root, [cache.files[position] for position in frame.index])


def texts_read(problem: Problem) -> list[str]:
    """The text encoders that a head needs to predict. A classifier needs none."""
    return list(problem.encoders("text") | problem.encoders("tokens")) if problem.task.paired else []


@dataclass(frozen=True)
class Features:
    """The features to compute. The encoders are given as sources, by a head's names for them."""

    backbones: Mapping[str, str | Source]
    texts: Mapping[str, str | Source]
    towers: Collection[str]
    """Those of `texts` that belong to the backbone of the same name."""
    extras: Mapping[str, Setting]
    layers: Mapping[str, Setting]
    text_layer: int | None
    pixel_range: PixelRange

    def of(self, table: Table, device: torch.device, progress: Progress, kept_in: Path | None = None) -> Cache:
        """A cache of the table's features, with the head's names for the encoders.

        Unless it is `kept_in` a folder, it is deleted once nothing can read from it any more, which includes the lazy
        columns of its rows.
        """
        from featcache.extraction import extract

        backbones, texts = (
            {name: replace(parse_name(source), name=name) for name, source in sources.items()}
            for sources in (self.backbones, self.texts)
        )
        frame = table.frame.assign(label="", words="", split="test")
        beside = [source for name, source in texts.items() if name not in self.towers]
        folder = TemporaryDirectory(prefix="featcache-", ignore_cleanup_errors=True)
        cache = extract(
            replace(table, frame=frame if table.task.paired else frame.assign(text="")),
            kept_in or Path(folder.name, "cache"),
            backbones=list(backbones.values()),
            text=beside or list(texts.values()),
            text_layer=self.text_layer,
            pixel_range="auto" if isinstance(self.pixel_range, str) else self.pixel_range,
            extras=self.extras,
            layers={name: self.layers.get(name, "none") for name in backbones},
            device=str(device),
            replace=True,
            progress=progress,
        )
        weakref.finalize(cache.shelves, folder.cleanup)
        return cache.read_as(map(cache.encoder, backbones), map(cache.text_encoder, texts))


def renamed(
    cache: Cache, backbones: Mapping[str, EncoderRecord], texts: Mapping[str, EncoderRecord], other: Cache | None = None
) -> Cache:
    """A view of `cache` with only these encoders, under these names. Some of their features may be in an `other`."""
    records = ([replace(record, name=name) for name, record in given.items()] for given in (backbones, texts))
    return cache.read_as(next(records), next(records), other)
