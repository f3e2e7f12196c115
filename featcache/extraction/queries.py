"""A few new images or texts as vectors of a cache's own encoders, to search the cache with."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from featcache import encoders
from featcache.data.tables.table import COLUMNS, Table
from featcache.encoders.names import is_custom
from featcache.errors import FeatcacheError
from featcache.extraction.encoder_set import may_load
from featcache.extraction.known_encoders import KnownEncoders
from featcache.progress import Progress
from featcache.store import Cache, EncoderRecord
from featcache.store.index import Index


class QueryEncoders:
    """Encodes what the cache does not hold, and writes nothing to it. A model that was loaded stays ready.

    The vectors are float32 [queries, width] and not normalised, as the cache's own are.
    """

    def __init__(self, cache: Cache, device: str = "auto", progress: Progress = Progress()) -> None:
        self._cache, self._device, self._progress = cache, device, progress
        self._known: dict[tuple[str, bool], KnownEncoders] = {}

    def images(self, backbone: str, files: Sequence[str | Path]) -> np.ndarray:
        record = replace(self._cache.encoder(backbone), extras={})
        if record.source is None:
            raise FeatcacheError(
                f"The features {backbone!r} were imported, so featcache cannot compute them for an image; "
                "search a cache that `featcache extract` made."
            )
        names = [Path(file).expanduser().as_posix() for file in files]
        frame = pd.DataFrame(dict.fromkeys(COLUMNS, "") | {"image": names}, dtype=str)
        known = self._known.setdefault((backbone, False), KnownEncoders([record], [], self._load, self._device))
        found = known.features(Table(frame, self._cache.task, Path.cwd(), names), [self._cache], self._progress)
        for image, reason in found.failures[["image", "reason"]].itertuples(index=False):
            raise FeatcacheError(f"The image {image} cannot be used ({reason}); give another.")
        return found.features(backbone)

    def texts(self, encoder: str, texts: Sequence[str]) -> np.ndarray:
        """A backbone's text tower is the `encoder` of the same name. It runs without the image side."""
        record, whole = replace(self._cache.text_encoder(encoder), text_layer=None), self._cache.index
        known = self._known.setdefault((encoder, True), KnownEncoders([], [record], self._load, self._device))
        manifest = replace(whole.manifest, backbones=(), text_encoders=(record,), shards=())
        index = Index(manifest, whole.table[:0], whole.rows[:0])
        found = known.filled(index, list(dict.fromkeys(texts)), [self._cache], self._progress)
        return found.text_vectors(encoder, texts)[0]

    def _load(self, record: EncoderRecord, text: bool) -> Any:
        name, path = record.name, self._cache.path
        if is_custom(record.source):
            raise FeatcacheError(
                f"The backbone {name!r} is a module of your own, which {path} cannot load; extract the new image "
                "into the cache from Python, or query with one that it holds."
            )
        model = None
        if may_load(record):
            model = (encoders.load_text_encoder if text else encoders.load_backbone)(str(record.source))
        if model is None or model.identity != record.identity:
            option = "--backbone" if name in self._cache.backbones else "--text"
            raise FeatcacheError(
                f"The weights of {name!r} have moved or changed since {path} was made; "
                f"run `featcache extract` on it again with {option} (it was {record.source!r})."
            )
        return model
