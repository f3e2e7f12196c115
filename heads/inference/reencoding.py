"""Encoding rows for one head, in a cache of their own: new images, or cached ones under fine-tuned encoders."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch

from featcache.data.images.ranges import PixelRange
from featcache.data.tables.table import Table
from featcache.encoders import Source, parse_name
from featcache.progress import Progress
from featcache.store import Cache, EncoderRecord

from ..batch import Problem


def cached_table(cache: Cache, frame: pd.DataFrame, root: Path) -> Table:
    """The rows of `frame`, whose index holds their positions in the cache, with their images below `root`."""
    return Table(frame.reset_index(drop=True), cache.task, root, [cache.files[position] for position in frame.index])


def texts_read(problem: Problem) -> list[str]:
    """The text encoders that a head needs to predict. A classifier needs none."""
    return list(problem.encoders("text") | problem.encoders("tokens")) if problem.task.paired else []


def extract_for(
    problem: Problem,
    backbones: Mapping[str, str | Source],
    texts: Mapping[str, str | Source],
    text_layer: int | None,
    pixel_range: PixelRange,
    table: Table,
    device: torch.device,
    progress: Progress,
) -> Cache:
    """A temporary cache of what the head reads. The encoders are given as sources, by the head's names for them.

    Its folder is deleted once nothing can read from it any more, which includes the lazy columns of its rows.
    """
    from featcache.extraction import extract

    frame = table.frame.assign(label="", words="", split="test")
    beside = [source for name, source in texts.items() if name not in problem.towers]
    folder = TemporaryDirectory(prefix="featcache-", ignore_cleanup_errors=True)
    cache = extract(
        replace(table, frame=frame if problem.task.paired else frame.assign(text="")),
        Path(folder.name, "cache"),
        backbones=list(backbones.values()),
        text=beside or list(texts.values()),
        text_layer=text_layer,
        pixel_range="auto" if isinstance(pixel_range, str) else pixel_range,
        extras=problem.extras,
        layers={parse_name(source).name: problem.layers.get(name, "none") for name, source in backbones.items()},
        device=str(device),
        progress=progress,
    )
    weakref.finalize(cache.shelves, folder.cleanup)
    images = {name: cache.encoder(parse_name(source).name) for name, source in backbones.items()}
    # A tower is stored under its backbone's name.
    stored = {name: images[name].name if name in problem.towers else parse_name(texts[name]).name for name in texts}
    return renamed(cache, images, {name: cache.text_encoder(stored[name]) for name in texts})


def renamed(cache: Cache, backbones: Mapping[str, EncoderRecord], texts: Mapping[str, EncoderRecord]) -> Cache:
    """A view of `cache` with only these encoders, under these names. Shards go by identity, not by name."""
    records = (tuple(replace(record, name=name) for name, record in given.items()) for given in (backbones, texts))
    manifest = replace(cache.index.manifest, backbones=next(records), text_encoders=next(records))
    return Cache(cache.path, replace(cache.index, manifest=manifest), cache.shelves)
