"""`extract`: bring a cache up to date with a table, computing only what it lacks.

Under `torchrun` each rank first stores its share of the items. Then each in turn does what a single process does: it
waits to be the only writer, computes whatever is still lacking (such as the share of a rank that died), and commits.
The ranks never communicate.
"""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace as changed
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from featcache.data.images.ranges import PixelRange
from featcache.data.readers.describing import announce
from featcache.data.readers.reading import read_table
from featcache.data.tables.source import Uncertain
from featcache.data.tables.table import Table
from featcache.errors import FeatcacheError
from featcache.extraction.class_wording import asked_names, tell_of_wording
from featcache.extraction.detected_words import with_detected_words
from featcache.extraction.encoder_set import EncoderSet
from featcache.extraction.leaks import refuse_learned_images
from featcache.extraction.missing_items import ImageWork, image_work, text_work
from featcache.extraction.near_copies import found_copies, known_copies, store_thumbnails
from featcache.extraction.pixel_range import Ranging
from featcache.extraction.request import Names, Request
from featcache.extraction.scanning import refuse_mostly_failed, scan
from featcache.extraction.splitting import split_index, with_remembered_group
from featcache.extraction.takeover import cache_folder, imported_keys, overlap, refuse_takeover
from featcache.progress import Progress
from featcache.ranks import Share
from featcache.store import Cache, EncoderRecord, open_cache
from featcache.store.index import COPY, DEPTH, IMPORTED, Index, Manifest
from featcache.store.writer import Writer, earlier_index, writing

if TYPE_CHECKING:
    from featcache.extraction.encoding import Encoding


def extract(
    data: str | Path | pd.DataFrame | Table,
    cache: str | Path | None = None,
    *,
    backbones: Names = None,
    text: Names = None,
    precision: str = "auto",
    device: str = "auto",
    layers: str | Sequence[int | str] | Mapping[str, Any] | None = None,
    grid: bool = False,
    views: int = 0,
    extras: Mapping[str, Any] | None = None,
    detector: bool | str | Path = False,
    class_names: str | Path | Mapping[Any, str] | pd.DataFrame | None = None,
    prompts: str | Sequence[str] | None = None,
    text_layer: int | None = None,
    pixel_range: str | Sequence[float] | None = "auto",
    root: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    task: str | None = None,
    encoding: str | None = None,
    uncertain: Uncertain | None = None,
    replace: bool = False,
    progress: Progress = Progress(),
) -> Cache:
    """Encode the images and strings of a table, a folder or a public data set, and return the cache.

    `backbones` defaults to those that the cache has, or to siglip2-b16, dinov2-s and clip-b32; `text="none"` adds no
    text encoder. The cache keeps every encoder and feature kind that it had, and extends them to new rows, unless
    `replace` is given. `layers` is "auto", "none", "all" or blocks such as [7, "class9"], or a mapping from backbones
    to those. By default the cache keeps its middle layers, and a backbone without a choice yet gets "auto".
    `extras` asks for feature kinds by name: `grid=True, views=4` is short for `extras={"grid": True, "views": 4}`.
    `detector` is True, or names a DETR model. The cache then has each image's objects, which become the words of a
    classification table that has none.
    `class_names` gives the text that is read in place of each class's code, and `prompts` the texts inside which a
    tower reads it, as in "a photo of a {}.". The cache keeps both, until "none" or "default" is given.
    `precision` is "auto", "fp32" or "int8"; a backbone that a cache holds in int8 stays so under "auto".
    `pixel_range` is the values of black and white in deep images, such as (0, 4095). Under "auto" the cache keeps
    its range, or finds one from the images. None reads them as format 1 did, for the runs that were made then.
    """
    start = time.perf_counter()
    extras = {"grid": grid, "views": views, **(extras or {})}
    request = Request.parse(backbones, text, precision, extras, layers, text_layer, pixel_range, detector, prompts)
    path = cache_folder(cache, data)
    root = None if root is None else Path(root)
    if isinstance(data, Table):
        table = data
    else:
        table = read_table(
            data, root=root, columns=columns, task=task, encoding=encoding, uncertain=uncertain, progress=progress
        )
        announce(table, data, progress.note)
    if text_layer is not None and not table.task.paired:
        raise FeatcacheError("Token states are stored for pairs only, and this table is not pairs; drop --text-layer.")
    names = asked_names(class_names, table, encoding, progress)

    earlier = earlier_index(path)
    table = with_remembered_group(table, None if replace else earlier)
    if earlier and earlier.manifest.no_text and request.text is None and not replace:
        request = changed(request, text=[])
        progress.note("Adding no text encoder, as this cache was made with --text none; --text NAME adds one.")
    job = _Extraction(path, table, request, names, device, replace, progress)
    share = Share.from_environment()
    if share.ranks > 1:
        progress.note(f"This is rank {share.rank} of {share.ranks}; the counts and times below are its own.")
        with writing(path, progress, rank=share.rank) as writer:
            job.prepare(writer.earlier)
            job.fill(writer, share)
        job.seconds["writing"] += writer.seconds
    else:
        job.prepare(earlier)  # most mistakes show here, before any folder is made
    with writing(path, progress) as writer:
        job.prepare(writer.earlier)
        job.fill(writer, Share())
        job.mark_copies(writer)
        job.commit(writer)
        result = open_cache(path)
    job.seconds["writing"] += writer.seconds
    tell_of_wording(result.index.manifest, table, bool(request.prompts), progress)
    job.report(result, time.perf_counter() - start)
    return result


class _Extraction:
    def __init__(
        self,
        path: Path,
        table: Table,
        request: Request,
        names: dict[str, str] | None,
        device: str,
        replace: bool,
        progress: Progress,
    ) -> None:
        self.seconds = {"reading": 0.0, "model": 0.0, "writing": 0.0}
        self._path, self._table, self._progress = path, table, progress
        self._exact, self._device, self._replace = request.exact, device, replace
        self._no_text, self._names = request.text == [], names
        self._encoders = EncoderSet(request, table, progress)
        self._ranging = Ranging(request.pixel_range, table.root, progress)
        self._range: PixelRange = "plain"
        self._rows = pd.DataFrame()
        self._earlier: Index | None = None
        self._encoded: Counter = Counter()
        self._thumbnails = 0

    def prepare(self, earlier: Index | None) -> None:
        """Decide on the rows and the encoders.

        This is called again under the lock, because another writer may have changed the cache in the meantime.
        """
        if self._rows.empty:
            start = time.perf_counter()
            self._rows = scan(self._table, earlier, self._progress)
            self.seconds["reading"] += time.perf_counter() - start
        refuse_mostly_failed(self._rows, self._table.root)
        self._earlier = earlier = None if self._replace else earlier
        self._rows = rows = self._rows[["file", "picture", "stamp", "reason", DEPTH]].copy()
        if earlier:
            refuse_takeover(self._path, earlier, *overlap(rows, self._table.root, earlier))
            for name in (record.name for record in earlier.manifest.backbones if not record.source):
                rows[IMPORTED + name] = imported_keys(self._path, earlier, name, self._table.frame["image"])
        self._range = self._ranging.settle(rows, earlier)
        refuse_mostly_failed(rows, self._table.root)
        if (copies := known_copies(rows, earlier, self._range)) is not None:
            rows[COPY] = copies
        self._encoders.gather(earlier.manifest if earlier else None, self._range)

    def fill(self, writer: Writer, share: Share) -> None:
        """Compute and store this rank's share of the features that the cache lacks."""
        images, texts = self._work(writer, share)
        if not images and not texts:
            return
        for name in {name for work in images for name in work.lacking}:
            self._encoders.backbone(name)
        for name in texts.keys() & self._encoders.text_encoders.keys():
            self._encoders.text_encoder(name)
        images, texts = self._work(writer, share)  # a model, once loaded, may turn out to have changed
        writer.require_room(self._encoding.size(images, texts) * share.ranks)
        if images:
            self._encoded["images"] += self._encoding.images(writer, images, self._rows, self._table.root, self._range)
        for name, lacking in texts.items():
            self._encoding.texts(writer, name, lacking)
            self._encoded["strings"] += len({text for kind in lacking.keys() - {"layers"} for text in lacking[kind]})
        writer.publish()

    def mark_copies(self, writer: Writer) -> None:
        """Find the near copies. The split depends on them, so it is final only after this step."""
        self._thumbnails = store_thumbnails(writer, self._rows, self._table.root, self._range, self._progress)
        if COPY not in self._rows:
            self._rows[COPY] = found_copies(writer, self._rows, self._range)
        if self._encoders.need_splits:
            self.fill(writer, Share())  # the final split may have moved rows into training, which gets more features

    def commit(self, writer: Writer) -> None:
        backbones = tuple(
            changed(record, width=writer.shelf(record.shelf("vectors")).width) if record.source else record
            for record in self._encoders.backbones.values()
        )
        index = with_detected_words(self._index(backbones, self._progress), writer, self._progress)
        records, table = (*backbones, *index.manifest.text_encoders), index.table
        refuse_learned_images(records, self._rows["picture"], table["split"] == "train", table["label"] != "")
        imported = {record.shelf("vectors") for record in backbones if not record.source}
        writer.commit(index, index.manifest.shelves() - imported)

    def _manifest(self, backbones: Iterable[EncoderRecord]) -> Manifest:
        table, texts = self._table, tuple(self._encoders.text_encoders.values())
        manifest = Manifest(table.task, str(table.root), table.bounds, tuple(backbones), texts, no_text=self._no_text)
        if earlier := self._earlier:
            manifest = changed(manifest, shards=earlier.manifest.shards, class_names=earlier.manifest.class_names)
        return manifest if self._names is None else changed(manifest, class_names=self._names)

    def _index(self, backbones: Iterable[EncoderRecord], progress: Progress | None) -> Index:
        return split_index(self._manifest(backbones), self._table, self._rows, self._earlier, progress)

    def report(self, cache: Cache, total: float) -> None:
        self._encoders.warn_of_changed_weights()
        if len(failures := cache.failures):
            self._progress.warn(
                f"Set aside {len(failures):,} of {len(self._rows):,} rows, such as {failures['image'].iloc[0]} "
                f"({failures['reason'].iloc[0]}); `featcache inspect` lists them, and the next extract retries them."
            )
        if not self._encoded.total():
            made = f"Made only {self._thumbnails:,} thumbnails" if self._thumbnails else "Nothing to compute"
            self._progress.note(f"{made}: the cache had the features of every usable row ({total:.1f} s).")
            return
        parts = ", ".join(f"{part} {seconds:.1f} s" for part, seconds in self.seconds.items())
        rest = max(0, total - sum(self.seconds.values()))
        counts = {noun: self._encoded[f"{noun}s"] for noun in ("image", "string")}
        done = " and ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
        self._progress.note(f"Encoded {done} in {total:.1f} s: {parts}, loading and the rest {rest:.1f} s.")

    @cached_property
    def _encoding(self) -> "Encoding":
        from featcache.extraction.encoding import Encoding

        return Encoding(self._encoders, self._device, self._exact, self.seconds, self._progress, {})

    def _work(self, writer: Writer, share: Share) -> tuple[list[ImageWork], dict[str, dict[str, list[str]]]]:
        exact, backbones = self._exact, self._encoders.backbones.values()
        trains = self._encoders.need_splits and (self._index(backbones, None).table["split"] == "train").to_numpy()
        rows = self._rows[["picture", "file"]].assign(trains=trains)[self._rows["reason"] == ""]
        strings = self._manifest(backbones).strings(self._table.frame)
        texts = {
            name: text_work(writer, record, strings, exact, share)
            for name, record in self._encoders.text_encoders.items()
        }
        images = image_work(writer, backbones, rows, exact, share)
        return images, {name: lacking for name, lacking in texts.items() if lacking}
