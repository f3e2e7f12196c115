"""Features computed elsewhere, from .npy files of any size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from dataclasses import replace as changed
from pathlib import Path

import numpy as np
import pandas as pd

from featcache.data.readers.describing import announce
from featcache.data.readers.reading import read_table
from featcache.data.tables.source import Uncertain
from featcache.data.tables.table import Table
from featcache.errors import FeatcacheError
from featcache.extraction.detected_words import with_detected_words
from featcache.extraction.splitting import split_index, with_remembered_group
from featcache.extraction.takeover import by_image, cache_folder, imported_keys, refuse_takeover
from featcache.progress import Progress
from featcache.store import Cache, EncoderRecord
from featcache.store.index import COPY, DEPTH, IMPORTED, Index, Manifest
from featcache.store.shards import SHARD_BYTES, STEP_VALUES, among, key_of, narrowed, text_keys, widened
from featcache.store.writer import Writer, stored_bytes, writing


def import_features(
    table: str | Path | pd.DataFrame,
    features: Mapping[str, str | Path | np.ndarray],
    cache: str | Path | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    task: str | None = None,
    encoding: str | None = None,
    uncertain: Uncertain | None = None,
    replace: bool = False,
    progress: Progress = Progress(),
) -> Cache:
    """Store arrays [rows, width], in the table's order, as backbones of a cache. No image need exist.

    The cache keeps its other encoders, unless `replace` is given.
    """
    if not features or not all(features):
        raise FeatcacheError("There are no named features to import; give --features NAME=FILE.npy.")
    path = cache_folder(cache, table)
    read = read_table(
        table, columns=columns, task=task, encoding=encoding, uncertain=uncertain, need_images=False, progress=progress
    )
    announce(read, table, progress.note)
    arrays = [_Array.checked(name, source, len(read.frame)) for name, source in features.items()]
    keys = {array: array.keys(progress) for array in arrays}

    with writing(path, progress) as writer:
        index = _new_index(path, read, keys, None if replace else writer.earlier, progress)
        index = with_detected_words(index, writer, progress)
        wanted = {array: writer.shelf(array.shelf).lacks(keys[array]) & ~keys[array].duplicated() for array in arrays}
        writer.require_room(sum(stored_bytes(new.sum(), new.sum() * array.width) for array, new in wanted.items()))
        for array, new in wanted.items():
            array.store(writer, keys[array], new.to_numpy(), progress)
        return Cache(path, writer.commit(index, [array.shelf for array in arrays]))


@dataclass(frozen=True, eq=False)
class _Array:
    name: str
    source: Path | np.ndarray
    length: int
    width: int

    @classmethod
    def checked(cls, name: str, source: str | Path | np.ndarray, rows: int) -> "_Array":
        source = Path(source).expanduser() if isinstance(source, str | Path) else np.asarray(source)
        array = _opened(source)
        if array.ndim != 2 or not array.shape[1] or array.dtype.kind not in "fiub":
            raise FeatcacheError(
                f"The features {name!r} are {array.dtype} of shape {array.shape}; give numbers of shape [rows, width]."
            )
        if len(array) != rows:
            raise FeatcacheError(
                f"The features {name!r} have {len(array):,} rows and the table has {rows:,}; "
                "give a vector for each row, in the table's order."
            )
        return cls(name, source, *array.shape)

    @property
    def record(self) -> EncoderRecord:
        return EncoderRecord(self.name, None, key_of(f"{IMPORTED}{self.name}/{self.width}".encode()), self.width)

    @property
    def shelf(self) -> str:
        return self.record.shelf("vectors")

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield blocks of rows in the array's own type.

        A file is mapped again for each block, so that its pages do not pile up in this process's memory.
        """
        step = max(1, SHARD_BYTES // stored_bytes(1, self.width))
        for start in range(0, self.length, step):
            yield slice(start, start + step), np.asarray(_opened(self.source)[start : start + step])

    def keys(self, progress: Progress) -> pd.Series:
        """A key for each row, which is the hash of its values.

        The `image` cannot be the key, because rows with the same `image` may have different vectors, as augmentations
        do.
        """
        parts, step = [], max(1, STEP_VALUES // self.width)
        with progress.bar(f"Checking {self.name}", self.length) as advance:
            for rows, block in self.blocks():
                keys: list[str] = []
                for at in range(0, len(block), step):
                    values = np.ascontiguousarray(widened(block[at : at + step]), "<f4")
                    if not np.isfinite(values).all():
                        row = rows.start + at + np.isfinite(values).all(1).argmin()
                        raise FeatcacheError(
                            f"The features {self.name!r} have a NaN or an infinite value in row {row:,} "
                            "(counting from 0); compute it again, or drop that row from the array and the table."
                        )
                    keys += map(key_of, values)
                parts.append(pd.Series(keys, dtype=str))
                advance(len(block))
        return pd.concat(parts, ignore_index=True)

    def store(self, writer: Writer, keys: pd.Series, wanted: np.ndarray, progress: Progress) -> None:
        if not wanted.any():
            return
        halves = _opened(self.source).dtype == np.float16
        narrow = not halves and self._fits_float16()
        if not narrow and not halves:
            progress.note(f"Storing {self.name} as float32, as float16 would lose some of its columns.")
        with progress.bar(f"Storing {self.name}", self.length) as advance:
            for rows, block in self.blocks():
                if (new := wanted[rows]).any():
                    values = block if new.all() else block[new]
                    values = values if halves else narrowed(widened(values)) if narrow else widened(values)
                    writer.write(
                        self.shelf, "imported", keys.iloc[rows][new].tolist(), np.arange(new.sum() + 1), values
                    )
                advance(len(block))

    def _fits_float16(self) -> bool:
        """Whether the rounding error of float16 is small compared with the spread of every column.

        Hand-made features can have any scale and offset.
        """
        step = max(1, self.length // 500)
        sample = np.concatenate([widened(block[::step]).astype(np.float64) for _, block in self.blocks()])
        with np.errstate(over="ignore"):
            error = np.sqrt(np.square(sample.astype(np.float16) - sample).mean(0))
        return bool(((error <= 0.01 * sample.std(0)) | (np.ptp(sample, axis=0) == 0)).all())


def _opened(source: Path | np.ndarray) -> np.ndarray:
    if isinstance(source, np.ndarray):
        return source
    try:
        return np.lib.format.open_memmap(source, mode="r")
    except OSError as error:
        raise FeatcacheError(f"The features file {source} cannot be read ({error.strerror}); check its path.") from None
    except ValueError:
        raise FeatcacheError(f"{source} is not a whole .npy file of numbers; save one array with numpy.save.") from None


def _new_index(
    cache: Path, table: Table, arrays: dict[_Array, pd.Series], earlier: Index | None, progress: Progress
) -> Index:
    """The index after this import. It still names the shards of the encoders that the import leaves alone."""
    images = table.frame["image"]
    rows = pd.DataFrame({"file": table.files, "picture": text_keys(images.tolist()), "stamp": "", "reason": ""})
    backbones = {array.name: array.record for array in arrays}
    keys = {array.name: of_array for array, of_array in arrays.items()}
    manifest = Manifest(table.task, str(table.root), table.bounds, (), ())
    if earlier:
        before = earlier.manifest
        refuse_takeover(cache, earlier, among(images, earlier.table["image"]), among(earlier.table["image"], images))
        for record in before.backbones:
            if record.source and record.name in backbones:
                raise FeatcacheError(f"The cache {cache} has a backbone {record.name!r}; import under another name.")
            if not record.source and record.name not in backbones:
                keys = keys | {record.name: imported_keys(cache, earlier, record.name, images)}
        if before.has_images:
            columns = [*rows.columns, *(column for column in (DEPTH, COPY) if column in earlier.rows)]
            rows = pd.DataFrame({column: by_image(earlier, column, images) for column in columns})
            manifest = changed(manifest, root=before.root)
            rows["stamp"] = rows["stamp"].fillna("")
            if (new := rows.isna().any(axis=1)).any():
                raise FeatcacheError(
                    f"The backbones of {cache} have not seen {new.sum():,} of these rows, such as "
                    f"{images[new].iloc[0]!r}; run `featcache extract` on this table first, or give another --cache."
                )
        backbones = {record.name: record for record in before.backbones} | backbones
        manifest = changed(manifest, text_encoders=before.text_encoders, shards=before.shards, no_text=before.no_text)
        manifest = changed(manifest, class_names=before.class_names)
    rows = rows.assign(**{IMPORTED + name: keys[name] for name in backbones if name in keys})
    manifest = changed(manifest, backbones=tuple(backbones.values()))
    return split_index(manifest, with_remembered_group(table, earlier), rows, earlier, progress)
