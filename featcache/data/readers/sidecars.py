"""Files beside an image that share its name: `.txt` for words or a caption, `.cls` and `.json` for a label."""

import json
import re
from contextlib import suppress
from typing import Any

from featcache.data.tables.cells import as_string, read_text
from featcache.data.tables.source import Source

SUFFIXES = (".txt", ".cls", ".json")

_NUMBER = re.compile(r"[-+]?\d*\.?\d+(?:e[-+]?\d+)?")
_FIELDS = {"label": ("label", "labels", "cls", "class"), "text": ("text", "caption")}


def beside(images: list[str], files: list[str], suffix: str) -> list[str | None]:
    """Return each image's sidecar file with this suffix, such as x.txt or x.jpg.txt for x.jpg, or None.

    WebDataset's key ends at the first dot, so there x.txt also belongs to x.rgb.jpg.
    """
    by_stem = {file[: -len(suffix)]: file for file in files if file[-len(suffix) :].lower() == suffix}
    if not by_stem:
        return [None] * len(images)
    keys = (re.sub(r"\.[^/]*$", "", image) if ".tar/" in image or suffix != ".txt" else "" for image in images)
    return [
        by_stem.get(image) or by_stem.get(image.rpartition(".")[0]) or by_stem.get(key)
        for image, key in zip(images, keys, strict=True)
    ]


def sidecar_columns(source: Source, images: list[str]) -> dict[str, list[str]]:
    """The `label`, `words` and `text` columns that the files beside `images` give."""
    text_files, classes, records = (beside(images, source.files, suffix) for suffix in SUFFIXES)
    columns = _from_records(source, records)
    if any(classes):
        columns["label"] = ["|".join(text.splitlines()) for text in _texts(source, classes)]
    return columns | (_from_text_files(source, _texts(source, text_files)) if any(text_files) else {})


def _texts(source: Source, files: list[str | None]) -> list[str]:
    return [read_text(source.path / file, source.encoding, source.progress).strip() if file else "" for file in files]


def _from_text_files(source: Source, texts: list[str]) -> dict[str, list[str]]:
    written = [text for text in texts if text][:1000]
    if 2 * sum(map(_is_data, written)) > len(written):
        source.progress.note(f"Ignoring the .txt files in {source.name}, which hold boxes or other data and no words.")
        return {}
    if any("|" in text for text in texts):
        return {"words": ["|".join(text.splitlines()) for text in texts]}
    lists = [re.split(r"[\n,;]", text) for text in texts]
    entries = [entry for listed in lists if len(listed) > 1 for entry in listed]
    if sum(len(entry.split()) <= 3 for entry in entries) > 0.9 * len(entries):
        source.progress.note(f"The .txt files in {source.name} list words, by line or by comma.")
        return {"words": ["|".join(listed) for listed in lists]}
    return {"text": [" ".join(text.split()) for text in texts]}


def _is_data(text: str) -> bool:
    """Whether a text is mostly numbers, as the boxes of YOLO and KITTI are, or else JSON or XML."""
    tokens = [token for token in re.split(r"[\s,;()\[\]]+", text[:2000]) if token]
    numbers = sum(bool(_NUMBER.fullmatch(token)) for token in tokens)
    return 3 * numbers >= 2 * len(tokens) or bool(re.match(r'\[?\s*\{\s*"|<[?\w].*>', text))


def _from_records(source: Source, files: list[str | None]) -> dict[str, list[str]]:
    """Read labels and texts from JSON sidecars. If the first file has neither field, the others are not parsed."""
    first = _record(_texts(source, [next(filter(None, files), None)])[0])
    fields = {
        column: source.renames[column] if column in source.renames else next((n for n in names if n in first), None)
        for column, names in _FIELDS.items()
    }
    if not any(field in first for field in fields.values()):
        return {}
    records = [_record(text) for text in _texts(source, files)]
    return {column: [as_string(r.get(field)) for r in records] for column, field in fields.items() if field in first}


def _record(text: str) -> dict[Any, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}
