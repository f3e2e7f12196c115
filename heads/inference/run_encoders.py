"""The encoders that a stored head learned from: finding their features in a cache, or computing them again."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd
import torch

from featcache.data.images.ranges import PixelRange, changes_reading, spelled
from featcache.data.tables.table import Table
from featcache.encoders import CustomBackbone, Source, load_backbone, load_text_encoder, parse_name
from featcache.encoders.base_model import weights_of
from featcache.encoders.names import is_built_in, is_custom, is_int8
from featcache.errors import FeatcacheError, unknown
from featcache.extraction.known_encoders import KnownEncoders
from featcache.extraction.request import listed_encoders
from featcache.kinds import Setting
from featcache.kinds.middle_layers import parse_layers
from featcache.progress import Progress
from featcache.store import Cache, EncoderRecord, open_cache
from featcache.store.index import IMPORTED
from featcache.tasks import TASKS

from ..batch import Problem, Rows
from ..data.inputs import read_rows
from ..data.needs import absent_kind
from ..runs import Run
from ..runs.record import Encoder, Result, Tuning
from ..runs.run import damaged
from ..runs.run_rows import refuse_other_imports
from .reencoding import renamed, texts_read

if TYPE_CHECKING:
    from featcache.encoders.encoder import Backbone, TextEncoder

Loaded = TypeVar("Loaded", "Backbone", "TextEncoder")


@dataclass(frozen=True)
class RunEncoders:
    """The encoders of one variant of a run. Features that come from any other weights are refused."""

    run: Run
    variant: Result
    problem: Problem
    device: torch.device
    custom: CustomBackbone | Sequence[CustomBackbone] = ()
    """The user's own modules, given again."""
    download: bool = False
    """Whether to fetch any model that the run names, and not only the built-in ones."""

    def inputs(self, cache: Cache, frame: pd.DataFrame) -> Rows:
        """What the head reads for the rows of `frame`, whose index holds their positions in the cache."""
        cache = self.features_in(cache) or cache
        self.refuse_other_features(cache)
        return read_rows(cache, frame, self.problem.backbones, self.problem.sizes, self.device)

    def new_inputs(self, table: Table, progress: Progress = Progress()) -> Rows:
        """What the head reads for the rows of a table, whose images must all be readable."""
        cache = self.extract(table, None, progress)
        return self.inputs(cache, cache.table)

    @property
    def pixel_range(self) -> PixelRange:
        """How the images that the head learned from were read."""
        return next((encoder.pixel_range for encoder in self._records[0] if encoder.source), "plain")

    def load_backbones(self) -> "list[Backbone]":
        """The image encoders behind the head's image vectors, in the head's order."""
        records = {encoder.name: encoder for encoder in self._records[0]}
        backbones = [self._loaded(records[name], load_backbone) for name in self.problem.backbones]
        if any(backbone.objects for backbone in backbones):
            raise FeatcacheError(
                f"The variant {self.variant.name!r} reads only the names of detected objects, so it has no backbone "
                "to look into; choose another with --variant."
            )
        return backbones

    def load_token_encoder(self) -> "TextEncoder":
        """The text encoder whose token states the head reads."""
        [name] = self.problem.encoders("tokens")
        return self._loaded(next(encoder for encoder in self._records[1] if encoder.name == name), load_text_encoder)

    def _loaded(self, encoder: Encoder, load: Callable[[Source], Loaded]) -> Loaded:
        if encoder.source is None or is_custom(encoder.source):
            what = "a module of your own," if encoder.source else "the imported features"
            raise FeatcacheError(
                f"This head learned from {what} {encoder.name!r}, so featcache has no model to look into; "
                "train on a cache that `featcache extract` made with a named backbone."
            )
        return self._verified(encoder, load)

    def _verified(self, encoder: Encoder, load: Callable[[Source], Loaded]) -> Loaded:
        loaded = load(self._source(encoder))
        _refuse_other_weights(encoder, loaded.identity)
        return loaded

    def _source(self, encoder: Encoder) -> Source:
        """Where to load an encoder from. A run may come from anyone, so only built-in models are downloaded unasked."""
        source = parse_name(str(encoder.source))
        if self.download and source.family == "adapters":
            load_backbone(replace(weights_of(source), download=True))
        custom = self._custom.get(source.name) if source.family == "custom" else None
        return replace(source, custom=custom, download=self.download or is_built_in(encoder.source))

    @cached_property
    def _custom(self) -> dict[str, CustomBackbone]:
        known, given = [each.name for each in self.run.record.backbones if is_custom(each.source)], {}
        for backbone in listed_encoders(self.custom):
            if not isinstance(backbone, CustomBackbone) or not known:
                raise FeatcacheError(f"The run {self.run.path} finds its named encoders by itself; drop {backbone!r}.")
            if backbone.name not in known:
                raise unknown("custom backbone in this run called", backbone.name, known)
            given[backbone.name] = backbone
        return given

    @property
    def _tuning(self) -> Tuning:
        return self.variant.tuning or Tuning({}, [], [])

    @cached_property
    def _records(self) -> tuple[list[Encoder], list[Encoder]]:
        """The backbones and the text encoders whose features the head reads. Fine-tuned ones are in the run."""
        problem, record, tuning = self.problem, self.run.record, self._tuning

        def read(cached: list[Encoder], tuned: list[Encoder], names: Collection[str]) -> list[Encoder]:
            held = {each.name: replace(each, source=str(self.run.path / str(each.source))) for each in tuned}
            return [held.get(encoder.name, encoder) for encoder in cached if encoder.name in names]

        return (
            read(record.backbones, tuning.backbones, problem.backbones),
            read(record.text_encoders, tuning.text_encoders, texts_read(problem)),
        )

    def features_in(self, cache: Cache) -> Cache | None:
        """`cache` as the head reads it, or None if it lacks the features of the head's fine-tuned encoders."""
        if self.variant.tuning is None:
            return cache
        held = self._held_in(cache)
        return renamed(cache, *held) if list(map(len, held)) == list(map(len, self._records)) else None

    def _held_in(self, cache: Cache) -> tuple[dict[str, EncoderRecord], dict[str, EncoderRecord]]:
        """The cache's backbones and text encoders that have all that the head reads, by the head's names."""
        (backbones, texts), manifest = self._records, cache.index.manifest

        def suits(record: EncoderRecord, encoder: Encoder) -> bool:
            return record.identity == encoder.identity and self._extras(encoder.name).items() <= record.extras.items()

        read = {e.name: r for e in texts for r in manifest.text_encoders if r.identity == e.identity}
        read = {e.name: read[e.name] for e in texts if e.name in read and read[e.name].text_layer == e.text_layer}
        return {e.name: r for e in backbones for r in manifest.backbones if suits(r, e)}, read

    def extract(self, table: Table, split: str | None, progress: Progress, cached: Cache | None = None) -> Cache:
        """The features of the table's rows in a `split`. Only what the run's own cache lacks is encoded.

        If it is the table of `cached`, what that holds is reused too.
        """
        rows = np.flatnonzero(table.frame["split"] == split) if split else np.arange(len(table.frame))
        if not len(rows):
            raise FeatcacheError(f"The table has no {split} rows; drop --split.")
        imported = [encoder.name for encoder in self._records[0] if encoder.source is None]
        held = self._held_in(cached)[0] if cached else {}
        for name in (name for name in imported if name not in held):
            raise _not_computable(name)
        frame = table.frame.iloc[rows].reset_index(drop=True)
        part = replace(table, frame=frame, files=[table.files[i] for i in rows])
        cache = self.known.features(part, [*filter(None, [cached]), *self.own_cache()], progress)
        if cached and imported:
            cache = _with_imported(cache, cached, rows, {name: held[name] for name in imported})
        if isinstance(self.pixel_range, str) and isinstance(found := cache.index.manifest.pixel_range, tuple):
            progress.warn(
                f"This head learned from 8-bit images, so the range {spelled(found)} comes from these deep images "
                "alone; to fix it, extract them with --pixel-range and predict with --cache."
            )
        return cache

    def images_of(self, cache: Cache, progress: Progress) -> Cache:
        """The images of any cache, as the head reads them. They are encoded if it lacks the head's backbones."""
        if len(held := self._held_in(cache)[0]) < len(self._records[0]):
            progress.note(f"The cache {cache.path} lacks features that this run reads, so they are computed now.")
            found = self.extract(Table(cache.table, TASKS["single"], cache.root, cache.files), None, progress, cache)
            if len(found.failures):
                progress.warn(f"{len(found.failures):,} rows are left out, as their images could not be read.")
            table = cache.table.set_axis(found.index.table.index)
            return Cache(found.path, replace(found.index, table=table), found.shelves)
        if any(encoder.source for encoder in self._records[0]):
            _refuse_other_range(self.pixel_range, cache)
        refuse_other_imports(self.run, view := renamed(cache, held, {}), self.problem.backbones)
        return view

    def refuse_imported(self) -> None:
        for encoder in (encoder for encoder in self._records[0] if encoder.source is None):
            raise _not_computable(encoder.name)

    def own_cache(self) -> list[Cache]:
        """The cache that the run trained on, if it can still be opened. Its features are taken by identity alone."""
        try:
            return [open_cache(self.run.record.cache)]
        except (FeatcacheError, OSError, ValueError):
            return []

    @property
    def known(self) -> KnownEncoders:
        return self._new_known() if self.custom else self._known  # a user's module may have changed since

    @cached_property
    def _known(self) -> KnownEncoders:
        return self._new_known()

    def _new_known(self) -> KnownEncoders:
        (backbones, texts), tokens = self._records, self.problem.encoders("tokens")
        return KnownEncoders(
            [
                _record(each, extras=self._extras(each.name), pixel_range=self.pixel_range)
                for each in backbones
                if each.source
            ],
            [_record(each, text_layer=each.text_layer if each.name in tokens else None) for each in texts],
            self._model,
            str(self.device),
        )

    def _model(self, record: EncoderRecord, text: bool) -> "Backbone | TextEncoder":
        for encoder in (*self._tuning.backbones, *self._tuning.text_encoders):
            if not (folder := self.run.path / str(encoder.source)).is_dir():
                raise damaged(folder)
        encoder = next(each for each in self._records[text] if each.name == record.name)
        return self._verified(encoder, load_text_encoder) if text else self._verified(encoder, load_backbone)

    def _extras(self, backbone: str) -> dict[str, Setting]:
        """The feature kinds that the head reads of a backbone beside its vectors, with their settings."""
        problem = self.problem
        layers = {"layers": problem.layers[backbone]} if backbone in problem.layers else {}
        return layers | (problem.extras if backbone == problem.backbones[0] else {})

    def refuse_other_task(self, cache: Cache) -> None:
        if cache.task.paired != self.problem.task.paired and not cache.task.ranks:  # unlabelled, with captions
            ours, theirs = ("matching", "classification")[:: 1 if self.problem.task.paired else -1]
            raise FeatcacheError(f"This run is for {ours}, but the cache {cache.path} is for {theirs}.")

    def refuse_other_features(self, cache: Cache) -> None:
        self.refuse_other_task(cache)
        problem, (backbones, texts) = self.problem, self._records
        for encoders, names, find in (
            (backbones, [*cache.backbones, cache.detector], cache.encoder),
            (texts, cache.text_encoders, cache.text_encoder),
        ):
            for encoder in encoders:
                if encoder.name not in names:
                    raise FeatcacheError(
                        f"The cache {cache.path} lacks {encoder.name!r}, which this head reads; extract with it."
                    )
                found = find(encoder.name)
                if encoder.name in problem.encoders("tokens") and found.text_layer != encoder.text_layer:
                    raise FeatcacheError(
                        f"The cache {cache.path} has the states of {encoder.name!r} at another layer than this head "
                        f"reads; extract with --text-layer {encoder.text_layer}."
                    )
                if is_int8(encoder.source) != is_int8(found.source):
                    ours, theirs = ("int8" if is_int8(each.source) else "floating point" for each in (encoder, found))
                    raise FeatcacheError(
                        f"This head learned from {encoder.name!r} in {ours}, but the cache {cache.path} has it in "
                        f"{theirs}; predict for the images themselves, or train the head on this cache."
                    )
                _refuse_other_weights(encoder, found.identity)
        if any(encoder.source for encoder in backbones):
            _refuse_other_range(self.pixel_range, cache)
        for kind, setting in problem.extras.items():
            if cache.encoder(problem.backbones[0]).extras.get(kind) != setting:
                learned = "" if setting is True else f", at the setting {setting!r}"
                raise FeatcacheError(f"This head needs {absent_kind(kind, problem.backbones[0])}{learned}.")
        for name, setting in problem.layers.items():
            if cache.encoder(name).extras.get("layers") != setting:
                raise FeatcacheError(
                    f"The cache {cache.path} lacks the middle layers of {name!r} that this head reads; "
                    f"extract with --backbone {name} --layers {parse_layers(setting)}."
                )


def _record(encoder: Encoder, **stored: Any) -> EncoderRecord:
    return EncoderRecord(encoder.name, encoder.source, encoder.identity, encoder.width, **stored)


def _with_imported(cache: Cache, cached: Cache, rows: np.ndarray, imported: Mapping[str, EncoderRecord]) -> Cache:
    """`cache`, whose table is these `rows` of the table of `cached`, with the features that were imported there."""
    old, new, manifest = cached.index.rows.iloc[rows].reset_index(drop=True), cache.index.rows, cache.index.manifest
    if ((new["reason"] == "") & ((old["picture"] != new["picture"]) | (old["reason"] != ""))).any():
        raise _not_computable(next(iter(imported)))  # the images are not those whose features were imported
    joined = Cache(cache.path, replace(cache.index, rows=new.join(old.filter(like=IMPORTED))), cache.shelves)
    backbones, texts = ({r.name: r for r in records} for records in (manifest.backbones, manifest.text_encoders))
    return renamed(joined, {**backbones, **imported}, texts, cached)


def _not_computable(imported: str) -> FeatcacheError:
    return FeatcacheError(
        f"This head learned from the imported features {imported!r}, which featcache cannot compute; "
        "import the new images' features under that name, and predict with --cache."
    )


def _refuse_other_range(learned: PixelRange, cache: Cache) -> None:
    """Refuse a cache whose images were not read in the same way as those that the head learned from.

    A head or a cache without deep images agrees with any range, but format 1 does not say whether there were any.
    """
    found = cache.index.manifest.pixel_range
    if learned is None and changes_reading(found):
        raise FeatcacheError(
            f"This head is from before pixel ranges, and the cache {cache.path} reads deep and multichannel images "
            "in the new way; train the head again on this cache, or predict for the images themselves."
        )
    both = isinstance(learned, tuple) and isinstance(found, tuple)
    if (both and learned != found) or (found is None and changes_reading(learned)):
        has = f"the pixel range {spelled(found)}" if isinstance(found, tuple) else "no recorded pixel range"
        option = f" with --pixel-range {spelled(learned)}" if isinstance(learned, tuple) else ""
        raise FeatcacheError(
            f"The cache {cache.path} has {has}, so its images were not read as this head's were; "
            f"extract it again{option}, or predict for the images themselves."
        )


def _refuse_other_weights(encoder: Encoder, identity: str) -> None:
    if identity != encoder.identity:
        what = "weights, code or transform" if is_custom(encoder.source) else "weights or settings"
        raise FeatcacheError(
            f"{encoder.name!r} has other {what} than when this head was trained; "
            "use the encoder as it was, or train the head again."
        )
