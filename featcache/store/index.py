"""The index: the table, the encoders and the list of shards. Replacing this one file is what changes a cache."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xxhash
from pydantic import Field, TypeAdapter

from featcache.data.images.ranges import PixelRange, changes_reading
from featcache.data.tables.name_lists import count_names
from featcache.errors import FeatcacheError
from featcache.kinds import Setting
from featcache.store.checksummed import Damaged, VerifiedFile, open_verified, refuse_link, with_checksum
from featcache.store.shards import SHARD_NAME, Strings, arrow_strings
from featcache.tasks import StoredTask, Task

FORMAT = 2
HOME = Path("cache")
MARKER, INDEX, SHARDS, LOCKS = "featcache.json", "index.h5", "shards", "locks"
IMPORTED, COPY, DEPTH = "imported:", "copy", "depth"


@dataclass(frozen=True)
class EncoderRecord:
    """What a cache knows of a backbone, of a detector, of a text encoder, or of imported features."""

    name: str
    source: str | None
    """What to pass to `extract` to get this encoder again; None if imported."""
    identity: str
    """Covers the weights and the preprocessing. For imported features, the name and the width."""
    width: int = 0
    files: tuple[tuple[str, int, int], ...] = ()
    """Path, size and time of the weight files when `identity` was worked out."""
    file_fingerprint: Annotated[str, Field(alias="sighting")] = ""
    """Ties `source` to those files on the machine that loaded them. It does not match on any other machine."""
    learned: tuple[str, ...] = ()
    """The keys of the images on which it was fine-tuned."""
    untuned: str = ""
    """Its identity before it was fine-tuned, if that is known."""

    # Backbones
    preprocessing: dict[str, Any] = field(default_factory=dict)
    has_tower: bool = False
    extras: dict[str, Setting] = field(default_factory=dict)
    """The feature kinds that it stores beside its vectors, with their settings."""
    layers_chosen: bool = False
    """Whether its middle layers were decided on. If so, and `extras` has none, `extract` adds none unasked."""
    pixel_range: PixelRange = None
    """How its images were read. All backbones of a cache have the same."""
    objects: tuple[str, ...] = ()
    """If it has any, it is a detector, and its vectors hold its confidence in each of them."""

    # Text encoders
    is_tower: bool = False
    multilingual: bool = False
    layers: int = 0
    text_layer: int | None = None
    """The layer whose token states are stored, where 0 is the embeddings; None if none are."""
    prompts: tuple[str, ...] = ()
    """The texts inside which a tower reads each class, if not the built-in ones."""
    layer_config: dict[str, Any] = field(default_factory=dict)
    layer_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The tensors of the layers after `text_layer`."""

    @property
    def image_kinds(self) -> dict[str, Setting]:
        """All the feature kinds that a backbone stores, with their settings."""
        return {"vectors": True, **self.extras}

    def text_items(self, strings: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """What a text encoder stores, given `Manifest.strings`: the strings that key each kind of item."""
        items = {kind: strings.get(kind, []) for kind in ("words", "classes", "texts")}
        if self.text_layer is not None:
            items |= {"tokens": items["texts"], "layers": list(self.layer_shapes)}
        return items

    def shelf(self, kind: str) -> str:
        """The name of the shelf that holds this encoder's items of one kind."""
        prompts = {"classes": json.dumps(self.prompts)} if self.prompts else {}
        setting = {"tokens": self.text_layer, "layers": self.text_layer, **prompts, **self.extras}.get(kind, True)
        return _shelf(kind, f"{self.identity}/{'' if setting is True else setting}", self.pixel_range)


def thumbnail_shelf(pixel_range: PixelRange) -> str:
    """The shelf of the small images by which near copies are found. It belongs to no encoder."""
    return _shelf("thumbnails", "1/", pixel_range)


def _shelf(kind: str, maker: str, pixel_range: PixelRange) -> str:
    """A shelf's name. It depends on the pixel range, so features from one range are never used for another."""
    maker += f"/{pixel_range}" if changes_reading(pixel_range) else ""
    return f"{kind}-{xxhash.xxh3_64_hexdigest(maker.encode())}"


@dataclass(frozen=True)
class Manifest:
    task: StoredTask
    root: str
    bounds: tuple[int, int] | None
    backbones: tuple[EncoderRecord, ...]
    """All that is stored for each image comes from one of these, so any detector is among them."""
    text_encoders: tuple[EncoderRecord, ...]
    shards: tuple[str, ...] = ()
    group: str | None = None
    """What `--column group=` was given: a column of the table, or "none"."""
    reading: dict[str, Any] = field(default_factory=dict)
    """`Table.options`"""
    no_text: bool = False
    """Whether `--text none` was given."""
    val_from_train: bool | None = None
    """Whether the stored validation rows are ones that the user marked as train. Format 1 does not say."""
    implied_labels: bool = False
    """`Table.implied_labels`"""
    own_split: bool = False
    """Whether featcache made the whole split, as no table that the cache remembers gave a labelled row one."""
    class_names: dict[str, str] = field(default_factory=dict)
    """The text that encoders read in place of a class's code. A class vector's key is that of the text."""

    @property
    def has_images(self) -> bool:
        """Whether any features were extracted from image files, rather than all imported."""
        return any(record.source for record in self.backbones)

    @property
    def pixel_range(self) -> PixelRange:
        return next((record.pixel_range for record in self.backbones if record.source), "plain")

    @property
    def detector(self) -> EncoderRecord | None:
        return next((record for record in self.backbones if record.objects), None)

    @property
    def prompts(self) -> tuple[str, ...]:
        return next((record.prompts for record in self.text_encoders if record.prompts), ())

    def named(self, classes: Iterable[str]) -> list[str]:
        """The classes as text encoders read them."""
        return [self.class_names.get(code, code) for code in classes]

    def strings(self, table: pd.DataFrame) -> dict[str, list[str]]:
        """What text encoders read: the `strings_of` the table, with its classes named, and the detector's objects."""
        strings = strings_of(table, self.task)
        if "classes" in strings:
            strings["classes"] = list(dict.fromkeys(self.named(strings["classes"])))
        if self.detector:
            strings["words"] = list(dict.fromkeys([*strings.get("words", ()), *self.detector.objects]))
        return strings

    def shelves(self) -> set[str]:
        """The names of all the shelves that the cache's encoders and thumbnails use."""
        shelves = {record.shelf(kind) for record in self.backbones for kind in record.image_kinds}
        shelves |= {thumbnail_shelf(self.pixel_range)} if self.has_images else set()
        return shelves | {record.shelf(kind) for record in self.text_encoders for kind in record.text_items({})}

    def shards_of(self, shelf: str) -> list[str]:
        return [name for name in self.shards if name.startswith(shelf)]


def no_former() -> pd.DataFrame:
    return pd.DataFrame(columns=["picture", "image", "split"], dtype=str)


@dataclass(frozen=True, eq=False)
class Index:
    """`table` and `rows` hold strings, and have a row for each of the user's, set aside or not.

    The columns of `rows` are `file`; `picture`, the key of its content; `stamp`, which spares reading the file again;
    `reason`, empty unless the row is set aside; `imported:NAME`, the key of the row's imported vector;
    `depth`, which says whether its image needs the pixel range; and `copy`, equal for near copies,
    if those were looked for.
    """

    manifest: Manifest
    table: pd.DataFrame
    rows: pd.DataFrame
    former: pd.DataFrame = field(default_factory=no_former)
    """The `picture`, `image` and `split` of labelled rows that have left the table, in case they come back."""

    def keys(self, record: EncoderRecord) -> pd.Series:
        """Each row's key on a backbone's shelves."""
        return self.rows["picture" if record.source else IMPORTED + record.name]

    def serialised(self) -> tuple[str, memoryview]:
        meta, arrays = TypeAdapter(Manifest).dump_python(self.manifest, by_alias=True), {}
        for part, frame in (("table", self.table), ("rows", self.rows), ("former", self.former)):
            meta[part] = list(frame.columns)
            for number, column in enumerate(frame.columns):
                arrays[f"{part}.{number}.offsets"], arrays[f"{part}.{number}.utf8"] = packed(frame[column])
        return with_checksum(meta, arrays)


def strings_of(table: pd.DataFrame, task: Task) -> dict[str, list[str]]:
    """The distinct words, class names and texts of a table. A pair's text counts even if it is empty."""
    texts = table["text"].unique().tolist()
    if task.paired:
        return {"texts": texts}

    words, classes = (count_names(table[column]).index.tolist() for column in ("words", "label"))
    return {"words": words, "classes": classes, "texts": [text for text in texts if text]}


def read_index(cache: Path) -> Index | None:
    """The cache's index, or None if no extraction into this folder has finished."""
    if not is_cache(cache):
        return None
    check_format(cache)
    if not (cache / INDEX).exists():
        return None
    with open_verified(cache / INDEX, mapped=False) as file:  # a mapped file could not be replaced on Windows
        for record in file.meta["backbones"]:  # format 1 has a key of its own for each of its two extras
            if "extras" not in record:
                record["extras"] = {kind: record[kind] for kind in ("grid", "views") if record.get(kind)}
        manifest = TypeAdapter(Manifest).validate_python(file.meta)
        former = _frame(file, "former") if "former" in file.meta else no_former()
        index = Index(manifest, _frame(file, "table"), _frame(file, "rows"), former)
        if not (
            len(index.table) == len(index.rows)
            and {"image", "label", "words", "text", "split"} <= set(index.table)
            and {"file", "picture", "stamp", "reason", *(index.keys(b).name for b in manifest.backbones)}
            <= set(index.rows)
            and list(former) == list(no_former())
            and all(map(SHARD_NAME.fullmatch, manifest.shards))
        ):
            raise ValueError(cache)
        return index


def finished_index(path: Path) -> Index:
    """The index of a cache that can be read."""
    if index := read_index(path):
        return index
    if is_cache(path):
        raise FeatcacheError(
            f"The cache {path} has no {INDEX}, so its extraction has not finished; "
            "run the same `featcache extract` again, and it goes on from where it stopped."
        )
    raise FeatcacheError(f"There is no cache at {path}; make one with `featcache extract DATA --cache {path}`.")


def is_cache(folder: Path) -> bool:
    return (folder / MARKER).is_file() or ((folder / INDEX).is_file() and (folder / SHARDS).is_dir())


def check_format(cache: Path) -> int:
    """The cache's format, unless it is one that this release cannot read."""
    for name in (MARKER, INDEX, SHARDS, LOCKS):
        refuse_link(cache / name)
    try:
        version = int(json.loads((cache / MARKER).read_bytes())["format"]) if (cache / MARKER).is_file() else FORMAT
    except (ValueError, KeyError, TypeError):
        raise Damaged(cache / MARKER, "does not give the cache's format") from None
    if version > FORMAT:
        raise FeatcacheError(
            f"The cache {cache} has format {version}, and this featcache reads up to {FORMAT}; upgrade featcache."
        )
    return version


def packed(strings: Strings) -> tuple[np.ndarray, np.ndarray]:
    """Offsets [n + 1] and UTF-8 bytes: Arrow's layout, so that a million rows load without a copy."""
    array = arrow_strings(strings)
    _, positions, data = array.buffers()
    offsets = np.frombuffer(positions, np.int64)[array.offset : array.offset + len(array) + 1]
    return offsets - offsets[0], np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]


def _frame(file: VerifiedFile, part: str) -> pd.DataFrame:
    columns = {}
    for number, name in enumerate(file.meta[part]):
        offsets, data = file[f"{part}.{number}.offsets"].copy(), file[f"{part}.{number}.utf8"]
        array = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
        array.validate(full=True)
        columns[name] = array
    return pa.table(columns).to_pandas()
