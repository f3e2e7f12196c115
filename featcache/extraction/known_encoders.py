"""Features of new images and texts under encoders whose identities are known, such as those of a run or of a cache.

What other caches hold is copied from them, and only the rest is encoded, so a model is loaded only if something is
lacking. Those caches are never written to. The copies make the result independent of whatever happens to them later.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import pandas as pd

from featcache.data.images.ranges import PixelRange
from featcache.data.tables.table import COLUMNS, Table
from featcache.extraction.missing_items import image_work, text_work
from featcache.extraction.pixel_range import Ranging
from featcache.extraction.scanning import look_at, refuse_mostly_failed
from featcache.kinds import feature_kind
from featcache.progress import Progress
from featcache.ranks import Share
from featcache.store import Cache, EncoderRecord
from featcache.store.borrowing import borrow
from featcache.store.index import Index, Manifest
from featcache.store.shards import text_keys
from featcache.store.writer import Writer, writing
from featcache.tasks import TASKS

if TYPE_CHECKING:
    from featcache.encoders.encoder import Backbone, TextEncoder

STAMPS_A_FILE = 100
"""Looking through more of a cache's file stamps than this takes about as long as reading one file again."""

Load = Callable[[EncoderRecord, bool], Any]
"""Loads a record's image encoder, or with True its text encoder. It must refuse one that has another identity."""


class KnownEncoders:
    """Encoders that are loaded when they are first needed, and then stay ready for later calls."""

    def __init__(
        self, backbones: Iterable[EncoderRecord], texts: Iterable[EncoderRecord], load: Load, device: str
    ) -> None:
        self.backbones = {record.name: record for record in backbones}
        self.text_encoders = {record.name: record for record in texts}
        self._load, self._device = load, device
        self._models: dict[tuple[str, bool], Any] = {}
        self._engines: dict[Any, Any] = {}
        self._range: PixelRange = next((record.pixel_range for record in self.backbones.values()), "plain")

    def backbone(self, name: str) -> "Backbone":
        return self._model(self.backbones[name], text=False)

    def text_encoder(self, name: str) -> "TextEncoder":
        return self._model(self.text_encoders[name], text=True)

    def features(self, table: Table, held: Sequence[Cache], progress: Progress) -> Cache:
        """A temporary cache with the table's images, and for pairs its texts. All rows are unlabelled test rows.

        It is deleted once nothing can read from it any more, which includes the lazy columns of its rows.
        """
        stamped = [cache.index for cache in held if len(cache.index.rows) < STAMPS_A_FILE * len(table.files)]
        rows = look_at(table, stamped, progress)
        refuse_mostly_failed(rows, table.root)
        span = self._range_for(rows, table.root, progress)
        backbones = tuple(replace(record, pixel_range=span) for record in self.backbones.values())
        texts = tuple(self.text_encoders.values()) if table.task.paired else ()
        manifest = Manifest(table.task, str(table.root), None, backbones, texts)
        frame = table.frame.assign(label="", words="", split="test")
        return self._filled(Index(manifest, frame, rows), frame["text"].unique().tolist(), held, progress)

    def of_texts(self, texts: list[str], held: Sequence[Cache], progress: Progress) -> Cache:
        """A temporary cache without rows, which has the features of these distinct texts. No backbone is loaded."""
        manifest = Manifest(TASKS["pairs"], "", None, (), tuple(self.text_encoders.values()))
        table, rows = (pd.DataFrame(columns=names, dtype=str) for names in (COLUMNS, ["picture", "reason"]))
        return self._filled(Index(manifest, table, rows), texts, held, progress)

    def _filled(self, index: Index, texts: list[str], held: Sequence[Cache], progress: Progress) -> Cache:
        """A temporary cache with this index. It has the features of the index's images, and those of `texts`."""
        folder = TemporaryDirectory(prefix="featcache-", ignore_cleanup_errors=True)
        path, manifest = Path(folder.name, "cache"), index.manifest
        with writing(path, progress) as writer:
            keys = index.rows["picture"][index.rows["reason"] == ""].unique().tolist()
            for record in manifest.backbones:
                for kind in (kind for kind in record.image_kinds if not feature_kind(kind).training_only):
                    borrow(writer, record.shelf(kind), keys, held)
            for record in manifest.text_encoders:
                for kind, strings in record.text_items({"texts": texts}).items():
                    borrow(writer, record.shelf(kind), text_keys(strings), held)
            self._encode(writer, index, {"texts": texts}, progress)
            cache = Cache(path, writer.uncommitted(index))
        weakref.finalize(cache.shelves, folder.cleanup)
        return cache

    def _encode(self, writer: Writer, index: Index, strings: Mapping[str, list[str]], progress: Progress) -> None:
        manifest, rows = index.manifest, index.rows
        usable = rows[rows["reason"] == ""].assign(trains=False)
        images = image_work(writer, manifest.backbones, usable, False, Share()) if manifest.backbones else []
        texts = {record.name: text_work(writer, record, strings, False, Share()) for record in manifest.text_encoders}
        texts = {name: lacking for name, lacking in texts.items() if lacking}
        if not images and not texts:
            return progress.note("Nothing to encode: the cache had all the features.")
        from featcache.extraction.encoding import Encoding

        encoding = Encoding(self, self._device, False, defaultdict(float), progress, self._engines)
        writer.require_room(encoding.size(images, texts))
        if images:
            encoding.images(writer, images, rows, Path(manifest.root), manifest.pixel_range)
        for name, lacking in texts.items():
            encoding.texts(writer, name, lacking)

    def _range_for(self, rows: pd.DataFrame, root: Path, progress: Progress) -> PixelRange:
        """The encoders' own range, unless they have none for these rows' deep images. A shelf's name depends on it."""
        found = Ranging("auto" if isinstance(self._range, str) else self._range, root, progress).settle(rows, None)
        refuse_mostly_failed(rows, root)
        return found if isinstance(self._range, str) and found != "plain" else self._range

    def _model(self, record: EncoderRecord, *, text: bool) -> Any:
        if (record.name, text) not in self._models:
            self._models[record.name, text] = replace(self._load(record, text), name=record.name)
        return self._models[record.name, text]
