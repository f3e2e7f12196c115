"""Deciding which encoders a cache holds. A model is loaded only to learn its identity or to encode something."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from featcache import encoders
from featcache.data.images.ranges import PixelRange
from featcache.data.tables.table import Table
from featcache.encoders import Source, parse_name
from featcache.encoders.names import (
    DEFAULT_BACKBONES,
    QUICK_BACKBONE,
    NotDownloaded,
    in_float,
    is_built_in,
    is_custom,
    is_int8,
    learned_images,
    untuned_identity,
)
from featcache.encoders.weight_files import unchanged
from featcache.errors import FeatcacheError, unknown
from featcache.extraction.languages import beyond_english
from featcache.extraction.layer_choice import fitting_extras, layer_fields
from featcache.extraction.request import Request
from featcache.kinds import feature_kind
from featcache.kinds.middle_layers import parse_layers
from featcache.progress import Progress
from featcache.store import EncoderRecord
from featcache.store.index import Manifest
from featcache.store.shards import key_of

if TYPE_CHECKING:
    from featcache.encoders.encoder import Backbone, Encoder, TextEncoder

LOADERS = 2
"""Increase this when a release loads unchanged files differently, so that identities are worked out again."""


class EncoderSet:
    """The records of a cache's encoders: those that it had, and those asked for."""

    def __init__(self, request: Request, table: Table, progress: Progress) -> None:
        self.backbones: dict[str, EncoderRecord] = {}
        self.text_encoders: dict[str, EncoderRecord] = {}
        self._request, self._table, self._progress = request, table, progress
        self._models: dict[tuple[str, bool], Any] = {}
        self._named: dict[str, Source] = {}
        self._said: set[str] = set()
        self._detector: str | None = None
        self._prompts: tuple[str, ...] = ()

    def gather(self, earlier: Manifest | None, pixel_range: PixelRange) -> None:
        request = self._request
        self.backbones = {record.name: record for record in earlier.backbones} if earlier else {}
        self.text_encoders = {record.name: record for record in earlier.text_encoders} if earlier else {}
        self._detector = earlier.detector.name if earlier and earlier.detector else None
        self._prompts = (earlier.prompts if earlier else ()) if request.prompts is None else request.prompts
        extracted = [name for name, record in self.backbones.items() if record.source and not record.objects]
        backbones = request.backbones or ([] if extracted else self._default_backbones())
        if request.precision == "fp32":  # int8 features are not exact, so such a backbone is loaded again in float
            self.backbones |= {name: _in_float(self.backbones[name]) for name in extracted}
        if request.precision == "int8" and not backbones:
            for name in extracted:
                self._require_int8(name)
        if request.detector:
            self._add_detector(request.detector)
        for source in backbones:
            if source.name == self._detector:
                raise _misplaced(source.name, is_detector=True)
            if source.name in self.backbones and source.name not in extracted:
                raise FeatcacheError(f"The cache has imported features named {source.name!r}; give another --cache.")
            if self._is_new(self.backbones, self._at_precision(source)):
                self.backbone(source.name)
        for name, record in self.backbones.items():
            self.backbones[name] = replace(record, pixel_range=pixel_range) if record.source else record
        wants_text = request.text != [] and (self._table.frame[["label", "words", "text"]] != "").any(axis=None)
        concerned = [source.name for source in backbones] or extracted
        for name in request.layers.keys() - set(concerned) if isinstance(request.layers, Mapping) else ():
            raise unknown("backbone of this extraction called", name, concerned)
        for name in concerned:
            self._set_layers(name, named=bool(backbones), cached=name in extracted)
            record = self.backbones[name]
            extras = record.extras | request.extras
            if extras and is_custom(record.source):
                raise FeatcacheError(
                    f"The backbone {name!r} is a module of your own, which gives vectors only; extract it without "
                    f"{' and '.join(extras)}, and under a name for which the cache holds only vectors."
                )
            self.backbones[name] = replace(record, extras=extras)
            if record.has_tower and wants_text and name not in self.text_encoders:
                self._load_tower(record)
        for source in self._default_text() if request.text is None else request.text:
            if self._is_new(self.text_encoders, source):
                self.text_encoder(source.name)
        for name in self.text_encoders:
            self._set_text_layer(name)
            self._set_prompts(name)

    @property
    def need_splits(self) -> bool:
        """Whether some features are stored for training rows only, so that the split decides what to compute."""
        return any(feature_kind(kind).training_only for record in self.backbones.values() for kind in record.extras)

    def warn_of_changed_weights(self) -> None:
        """Warn about encoders whose files have changed.

        An encoder that is neither named nor needed is not loaded, so the cache keeps the features of its old weights.
        """
        for name, record in (self.text_encoders | self.backbones).items():
            if record.files and Path(record.files[0][0]).exists() and not unchanged(record.files):
                self._progress.warn(
                    f"The files of {name} have changed; name it in this command to bring it up to date."
                )

    def backbone(self, name: str) -> "Backbone":
        """Load a backbone and update its record. Its identity may change, and with it the names of its shelves."""
        record = self.backbones[name]
        model = self._load(record, text=False)
        if bool(model.objects) != (name == self._detector):
            raise _misplaced(name, is_detector=bool(model.objects))
        self.backbones[name] = _identified(
            record, model, has_tower=model.has_tower, preprocessing=model.preprocessing.settings, objects=model.objects
        )
        if record.identity != model.identity:
            self.backbones[name] = replace(self.backbones[name], extras=fitting_extras(record, model))
        # If a backbone's weights have changed, its text tower must be loaded again too.
        if name in self.text_encoders and self.backbones[name].file_fingerprint != record.file_fingerprint:
            if model.has_tower:
                self._load_tower(self.backbones[name])
            elif self.text_encoders[name].is_tower:
                del self.text_encoders[name]
        return model

    def text_encoder(self, name: str) -> "TextEncoder":
        """Load a text encoder and update its record. Its identity may change, and with it the names of its shelves."""
        record = self.text_encoders[name]
        model = self._load(record, text=True)
        facts = {fact: getattr(model, fact) for fact in ("width", "is_tower", "multilingual", "layers")}
        self.text_encoders[name] = _identified(record, model, **facts)
        self._set_prompts(name)
        return model

    def _add_detector(self, source: Source) -> None:
        """A cache has one detector, so another takes its place."""
        if source.name != self._detector:
            if source.name in self.backbones:
                raise _misplaced(source.name, is_detector=False)
            if self._detector:
                self._note(f"The detector {source.name} takes the place of {self._detector}.")
                del self.backbones[self._detector]
        self._detector = source.name
        if self._is_new(self.backbones, source):
            self.backbone(source.name)

    def _at_precision(self, source: Source) -> Source:
        """`source` in int8 or in floating point.

        A backbone that the cache holds in int8 stays in int8 until fp32 is asked for.
        """
        asked, held = self._request.precision, self.backbones.get(source.name)
        int8 = asked == "int8" or (asked == "auto" and source.int8)
        if held and int8:
            self._require_int8(source.name)
        return source.with_int8(is_int8(held.source) if held else int8)

    def _require_int8(self, name: str) -> None:
        if not is_int8(self.backbones[name].source):
            raise FeatcacheError(
                f"The cache holds {name} in floating point, which is never mixed with int8; "
                "drop --precision int8, or give another --cache."
            )

    def _load_tower(self, backbone: EncoderRecord) -> None:
        name, source = backbone.name, _in_float(backbone).source
        self.text_encoders[name] = EncoderRecord(name, source, "", 0, backbone.files, backbone.file_fingerprint)
        self.text_encoder(name)

    def _is_new(self, records: dict[str, EncoderRecord], source: Source) -> bool:
        """Enter an encoder that the user named, and say whether it must be loaded to be identified."""
        record = records.get(source.name, EncoderRecord(source.name, None, ""))
        if not (record.source and source.may_stand_for(record.source) and is_here(record)):
            record = replace(record, source=source.source)
        records[source.name] = record
        self._named[in_float(str(record.source))] = source
        return not (is_here(record) and record.file_fingerprint.endswith(f"/{LOADERS}"))

    def _load(self, record: EncoderRecord, *, text: bool) -> Any:
        assert record.source
        if (record.source, text) not in self._models:
            named = self._named.get(in_float(record.source))
            if named is None and is_custom(record.source):
                raise FeatcacheError(
                    f"The cache also holds {record.name!r}, a module of your own that has new rows to encode; "
                    "pass it again in `backbones` from Python, or drop it with --replace."
                )
            if named is None and not may_load(record):
                option = "--text" if text and record.name not in self.backbones else "--backbone"
                option = "--detector-model" if record.objects else option
                raise FeatcacheError(
                    f"The cache also holds {record.name!r}, which has new rows to encode, and its weights are not "
                    f"where they were; name it with {option} (it was {record.source!r}), or drop it with --replace."
                )
            load = encoders.load_text_encoder if text else encoders.load_backbone
            source: str | Source = record.source
            if named and (named.custom or not named.download):
                source = replace(parse_name(source), custom=named.custom, download=named.download)
            model = load(source)
            if named and named.may_stand_for(model.source):
                self._named[in_float(model.source)] = named
                self._models[model.source, text] = model
            self._models[record.source, text] = model
            if record.identity not in ("", model.identity):
                what = "precision" if is_here(record) and self._request.exact else "weights or the preprocessing"
                self._progress.note(f"The {what} of {record.name} changed, so its features are computed again.")
        return replace(self._models[record.source, text], name=record.name)  # a source may have gained a commit

    def _note(self, message: str) -> None:
        """Say something once, although `gather` is called twice."""
        if message not in self._said:
            self._said.add(message)
            self._progress.note(message)

    def _default_backbones(self) -> list[Source]:
        self._note(
            f"Using the default backbones, {', '.join(DEFAULT_BACKBONES)}, which are chosen for accuracy; "
            f"--backbone {QUICK_BACKBONE} is the quick choice."
        )
        return [parse_name(name) for name in DEFAULT_BACKBONES]

    def _set_layers(self, name: str, *, named: bool, cached: bool) -> None:
        """A backbone gets middle layers unasked only if none were decided on yet, and if it can be loaded."""
        record, asked = self.backbones[name], self._request.layers
        choice = asked.get(name) if isinstance(asked, Mapping) else asked
        if is_custom(record.source):
            if choice not in (None, "auto", "none"):
                raise FeatcacheError(f"The backbone {name!r} is a module of your own, so leave out --layers.")
            return
        if choice is None and (record.layers_chosen or not (named or may_load(record))):
            return
        images = self._table.frame["image"].nunique()
        try:
            fields = layer_fields(
                record, choice or self._usual_layers(name), partial(self.backbone, name), images, self._note
            )
        except NotDownloaded:
            if choice is not None:
                raise
            return self._note(f"The middle layers of {name} are not added, as its weights cannot be had here.")
        self.backbones[name] = replace(self.backbones[name], **fields)
        if cached and choice is None and "layers" in fields["extras"]:
            self._note(
                f"Adding the middle layers of {name}, which needs one pass over all images; --layers none skips it."
            )

    def _usual_layers(self, name: str) -> str:
        """A fine-tuned backbone gets the layers that the cache has of its untuned form, which its run read too."""
        untuned = self.backbones[name].untuned
        twin = next((each for each in self.backbones.values() if each.identity == untuned and each.layers_chosen), None)
        if twin is None or not self.backbone(name).sample_blocks:
            return "auto"
        return parse_layers(twin.extras.get("layers", "none"))

    def _default_text(self) -> list[Source]:
        frame, records = self._table.frame, self.text_encoders.values()
        pairs = self._table.task.paired
        names = []
        if all(record.is_tower for record in records):
            if pairs and not self._table.task.ranks:
                names.append(("mbert", "IGFE needs BERT's token states"))
            elif pairs:
                names += [("minilm-multilingual", "no backbone has a text tower")] * (not records)
            elif not records and (self._detector or (frame[["words", "text"]] != "").any(axis=None)):
                names.append(("mbert", "the table has words and no backbone has a text tower"))
        if (
            pairs
            and "minilm-multilingual" not in {*self.text_encoders, *dict(names)}
            and (reason := beyond_english(frame))
        ):
            names.append(("minilm-multilingual", reason))
        for name, reason in names:
            if (name, True) not in self._models:
                self._note(f"Adding the text encoder {name}, as {reason}; --text chooses others.")
        return [parse_name(name) for name, _ in names]

    def _set_prompts(self, name: str) -> None:
        record = self.text_encoders[name]
        self.text_encoders[name] = replace(record, prompts=self._prompts if record.is_tower else ())

    def _set_text_layer(self, name: str) -> None:
        record, layer = self.text_encoders[name], self._request.text_layer
        if not self._table.task.paired or not record.layers:
            layer = None
        elif layer is None:
            layer = record.layers if record.text_layer is None else min(record.text_layer, record.layers)
        elif not 0 <= layer <= record.layers:
            raise FeatcacheError(
                f"The text encoder {name} has no layer {layer}; give --text-layer 0 to {record.layers}."
            )
        if layer != record.text_layer or (record.source, True) in self._models:
            halfway = layer is not None and layer < record.layers
            config, weights = self.text_encoder(name).remaining_layers(layer or 0) if halfway else ({}, {})
            shapes = {tensor: value.shape for tensor, value in weights.items()}
            record = self.text_encoders[name]
            self.text_encoders[name] = replace(record, text_layer=layer, layer_config=config, layer_shapes=shapes)


def _identified(record: EncoderRecord, model: "Encoder", **facts: Any) -> EncoderRecord:
    """`record` with the identity and the files of the loaded `model`, and with other `facts` about it."""
    source = model.source if parse_name(str(record.source)).may_stand_for(model.source) else record.source
    facts["file_fingerprint"] = f"{_file_fingerprint(source, model.files)}/{LOADERS}"
    facts |= {"learned": tuple(sorted(learned_images(source))), "untuned": untuned_identity(source)}
    return replace(record, source=source, identity=model.identity, files=model.files, **facts)


def _misplaced(name: str, *, is_detector: bool) -> FeatcacheError:
    if is_detector:
        return FeatcacheError(f"The encoder {name!r} is a detector and not a backbone; give it to --detector-model.")
    return FeatcacheError(
        f"The encoder {name!r} is not a DETR detector; give --detector alone to use the built-in one."
    )


def _in_float(record: EncoderRecord) -> EncoderRecord:
    return replace(record, source=record.source and in_float(record.source))


def may_load(record: EncoderRecord) -> bool:
    """Whether an encoder may be loaded although the user has not named it.

    A cache from someone else must not make featcache download or open whatever it names.
    """
    return is_built_in(record.source) or is_here(record)


def is_here(record: EncoderRecord) -> bool:
    """Whether this machine has loaded this source from these files, and they have not changed since."""
    return unchanged(record.files) and record.file_fingerprint.startswith(
        _file_fingerprint(record.source, record.files)
    )


def _file_fingerprint(source: str | None, files: Iterable[tuple[str, int, int]]) -> str:
    """A hash of the source and of its files' inodes and change times.

    Unlike sizes and modification times, those cannot be set or guessed, so the hash matches only on this machine.
    """
    marks = [(status.st_ino, status.st_ctime_ns) for status in (Path(path).stat() for path, _, _ in files)]
    return key_of(repr((source and in_float(source), marks)).encode())
