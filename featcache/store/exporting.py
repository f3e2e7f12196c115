"""A cache as one plain HDF5 file in the table's order, or just its table."""

from pathlib import Path
from urllib.parse import quote

import h5py
import numpy as np
import pandas as pd

from featcache.atomic_files import output
from featcache.data.tables.table_files import write_table
from featcache.errors import FeatcacheError
from featcache.kinds import feature_kind
from featcache.store.cache import Cache
from featcache.store.index import strings_of
from featcache.store.shards import offsets_of

_VALUES_A_STEP = 1 << 24
_TEXTS_A_STEP = 1000
_OBJECTS = "detected_objects"
_GROUPS = ("table", "backbones", "text_encoders")


def export(cache: Cache, out: str | Path) -> None:
    """Write `out`: everything if it ends in .h5 or .hdf5, else the usable rows with their splits, as a table."""
    out = Path(out)
    if out.suffix.lower() not in (".h5", ".hdf5"):
        write_table(_with_objects(cache), out)
        return
    if out.resolve().is_relative_to(cache.path.resolve()):
        raise FeatcacheError(f"{out} is inside the cache; export to another folder.")
    with output(out) as stream, h5py.File(stream, "w") as file:
        file.attrs["task"] = str(cache.task)
        table, backbones, texts = (file.create_group(name, track_order=True) for name in _GROUPS)
        for column in cache.table:
            _strings(table, str(column), cache.table[column])
        for name in cache.backbones:
            _backbone(cache, name, backbones.create_group(_link(name)))
        if cache.detector:
            _detector(cache, cache.detector, file.create_group("detector"))
        for name in cache.text_encoders:
            _text_encoder(cache, name, texts.create_group(_link(name)))


def _with_objects(cache: Cache) -> pd.DataFrame:
    """The table, with a column of any detected objects. A column of the user's own is never replaced."""
    if cache.detector is None or _OBJECTS in cache.table:
        return cache.table
    return cache.table.assign(**{_OBJECTS: list(map("|".join, cache.objects()))})


def _backbone(cache: Cache, name: str, group: h5py.Group) -> None:
    rows = np.arange(len(cache.table))
    for kind, setting in cache.encoder(name).image_kinds.items():
        first, found = cache.read(kind, name, rows=rows[:1])[0], np.zeros(len(rows), bool)
        shape = first.shape[2:] if kind == "vectors" else first.shape[1:]
        dataset = group.create_dataset(kind, (len(rows), *shape), first.dtype)
        dataset.attrs["setting"] = setting
        for step in np.array_split(rows, min(len(rows), dataset.size // _VALUES_A_STEP + 1)):
            values, found[step] = cache.read(kind, name, rows=step)
            dataset[step[0] : step[-1] + 1] = values.reshape(-1, *shape)
        if feature_kind(kind).training_only:
            group[f"has_{kind}"] = found


def _detector(cache: Cache, name: str, group: h5py.Group) -> None:
    group.attrs["name"], group["confidences"] = name, cache.features(name, dtype=None)
    _strings(group, "names", pd.Series(cache.encoder(name).objects, dtype=str))
    _strings(group, "objects", pd.Series(map("|".join, cache.objects()), dtype=str))


def _text_encoder(cache: Cache, name: str, group: h5py.Group) -> None:
    readers = {"words": cache.word_vectors, "classes": cache.class_vectors, "texts": cache.text_vectors}
    manifest = cache.index.manifest
    labels = strings_of(cache.table, cache.task).get("classes", [])
    for kind, strings in (manifest.strings(cache.table) | {"classes": labels}).items():
        vectors, found = readers[kind](name, strings)
        if not found.any():
            continue
        part, strings = group.create_group(kind), [strings[position] for position in np.flatnonzero(found)]
        _strings(part, "strings", pd.Series(strings, dtype=str))
        part["vectors"] = vectors[found]
        if kind == "classes":
            _strings(part, "names", pd.Series(manifest.named(strings), dtype=str))
        if kind == "texts" and cache.text_encoder(name).text_layer is not None:
            _token_states(cache, name, strings, part)


def _token_states(cache: Cache, name: str, texts: list[str], group: h5py.Group) -> None:
    states = cache.text_items(name, "tokens", texts)
    group["token_offsets"] = offsets = offsets_of(states.shelf.sizes[states.positions])
    dataset = group.create_dataset("token_states", (offsets[-1], states.shelf.width), states.read([0])[0].dtype)
    for start in range(0, len(texts), _TEXTS_A_STEP):
        values = states.read(slice(start, start + _TEXTS_A_STEP))[0]
        dataset[offsets[start] : offsets[start] + len(values)] = values


def _strings(group: h5py.Group, name: str, strings: pd.Series) -> None:
    values = strings.str.replace("\0", "\ufffd").to_numpy(object)  # HDF5 ends a string at NUL
    group.create_dataset(_link(name), data=values, dtype=h5py.string_dtype())


def _link(name: str) -> str:
    """A user's name as one HDF5 name: a slash would make a group, and a lone dot is the group itself."""
    return "%2E" if name == "." else quote(name, safe=" :") or "%"
