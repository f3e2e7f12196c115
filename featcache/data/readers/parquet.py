"""Parquet files, also as Hugging Face writes them: with the images inside, and the class names in the metadata."""

import io
import json
from contextlib import suppress
from typing import Any

import pandas as pd
import pyarrow as pa

from featcache.data import archives
from featcache.data.tables.cells import as_strings
from featcache.data.tables.headers import column_option, header_key, image_rank
from featcache.data.tables.locating import distinct_names
from featcache.data.tables.name_lists import class_names, translated
from featcache.data.tables.source import Rows, Source
from featcache.errors import FeatcacheError

_LONGEST_TEXT = 4096
"""Some programs store strings as binary. A binary column that averages more bytes than this is taken to hold files."""


def parquet(source: Source) -> Rows:
    import pyarrow.parquet as pq

    try:
        in_place = source.path.exists()
        with pq.ParquetFile(source.path if in_place else io.BytesIO(archives.read_file(source.path))) as file:
            schema, binary = file.schema_arrow, [field.name for field in file.schema_arrow if _holds_files(file, field)]
            if binary and not in_place:
                raise FeatcacheError(f"{source.name} holds images, but is itself in an archive; unpack that.")
            embedded = _image_column(binary, schema.names, source)
            # Without pandas' metadata, an index comes back as the column that it was.
            table = file.read([name for name in schema.names if name not in (*binary, "__index_level_0__")])
            cells = as_strings(table.to_pandas(ignore_metadata=True, integer_object_nulls=True))
            cells, named = _with_class_names(cells, schema.metadata or {}, source)
            if embedded is None:
                return Rows(cells, named_classes=named)
            images, files = _embedded_images(file, embedded, source)
    except (pa.ArrowException, ValueError) as error:
        raise FeatcacheError(f"{source.name} is not a readable Parquet file ({error}); write it again.") from error
    header = embedded if "image" in source.renames else "image"
    cells = cells.rename(columns={name: f"{name}_" for name in cells.columns if header_key(name) == header})
    return Rows(cells.reindex(images.index).assign(**{header: images}), files, source.path.parent, named_classes=named)


def _holds_files(file: Any, field: Any) -> bool:
    """Whether a column holds bytes that are not text, either directly or as {"bytes", "path"}."""
    leaves = _leaves(file, f"{field.name}.bytes") or _leaves(file, field.name)
    if "binary" not in str(field.type) or (leaves and _nulls(leaves) == file.metadata.num_rows):
        return False
    if pa.types.is_nested(field.type) or not file.metadata.num_rows:
        return True
    if sum(leaf.total_uncompressed_size for leaf in leaves) > _LONGEST_TEXT * file.metadata.num_rows:
        return True
    with suppress(UnicodeDecodeError):
        sample = next(file.iter_batches(20, columns=[field.name]))[0].to_pylist()
        return any("\0" in cell.decode() for cell in sample if cell)
    return True


def _leaves(file: Any, path: str) -> list[Any]:
    """The metadata of one stored column in each row group."""
    found = [at for at in range(len(file.schema)) if file.schema.column(at).path == path]
    return [file.metadata.row_group(group).column(at) for at in found for group in range(file.num_row_groups)]


def _nulls(leaves: list[Any]) -> int:
    return sum(leaf.statistics.null_count or 0 for leaf in leaves if leaf.statistics)


def _image_column(binary: list[str], names: list[str], source: Source) -> str | None:
    """The column that holds the images, or None if the table only names them."""
    if stated := [name for name in names if image_rank(name, source.renames) == 4]:
        return stated[0] if stated[0] in binary else None
    if "image" in source.renames or not binary:
        return None
    likely = [name for name in binary if image_rank(name, {})] or binary
    if len(likely) > 1:
        options = " or ".join(column_option("image", name) for name in likely)
        raise FeatcacheError(f"{source.name} has {len(likely)} columns of files; choose the images with {options}.")
    return likely[0]


def _embedded_images(file: Any, column: str, source: Source) -> tuple[pd.Series, pd.Series]:
    """Return each row's `image` and file. A row that has a path but no bytes refers to a file outside the table."""
    if not (leaves := _leaves(file, f"{column}.bytes") or _leaves(file, column)):
        raise FeatcacheError(
            f"{source.name} has lists or records of files in `{column}`, but a cell holds one image; "
            "give each image its own row."
        )
    count = archives.parquet_metadata(source.path).num_rows
    if (largest := max((leaf.total_uncompressed_size for leaf in leaves), default=0)) > archives.HELD_BYTES:
        source.progress.note(
            f"{source.name} has a row group of {largest / 1e6:,.0f} MB, which is slow to read out of order, as "
            "`finetune` does; to fine-tune, write the file with row_group_size=100."
        )
    files = pd.Series([f"{source.path.name}/{column}/{row}" for row in range(count)], range(1, count + 1), str)
    if not _leaves(file, f"{column}.path"):
        return files, files
    paths = as_strings(file.read([f"{column}.path"]).flatten().to_pandas()).iloc[:, 0]
    if _nulls(leaves):
        batches = file.iter_batches(100, columns=[f"{column}.bytes"])
        outside = [null for part in batches for null in part[0].flatten()[0].is_null().to_pylist()]
        files = files.mask(pd.Series(outside, files.index) & (paths != ""), paths)
    return distinct_names(paths.mask(paths == "", files), files), files


def _with_class_names(cells: pd.DataFrame, metadata: dict[bytes, bytes], source: Source) -> tuple[pd.DataFrame, bool]:
    """Replace the numbers in each `ClassLabel` column by names, and -1 by "". Also say if there was such a column."""
    features = {}
    with suppress(KeyError, TypeError, ValueError):
        features = dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    named = []
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) and feature else feature
        feature = feature.get("feature", feature) if isinstance(feature, dict) else {}
        if column not in cells or not isinstance(feature, dict) or not isinstance(feature.get("names"), list):
            continue
        names = class_names({str(at): str(name) for at, name in enumerate(feature["names"])}) | {"-1": ""}
        cells[column] = translated(cells[column], lambda cell: "|".join(names.get(n, n) for n in cell.split("|")))  # noqa: B023
        named.append(column)
    if len(named) == 1 and "label" not in source.renames and not {"label", "labels"} & set(map(header_key, cells)):
        cells = cells.rename(columns={named[0]: "label"})
    return cells, bool(named)
