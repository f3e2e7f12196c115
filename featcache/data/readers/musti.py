"""MUSTI's JSON: pairs of an image's URL and a passage, as {"pairs": [...]} or as a bare list."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from featcache.atomic_files import output
from featcache.data.readers.json_records import cells_of, is_records
from featcache.data.tables.source import Rows, Source
from featcache.data.tables.urls import URL
from featcache.tasks import TASKS


def musti(source: Source) -> Rows | None:
    """Read the pairs. The task is set here, because it cannot be inferred from MUSTI's unlabelled test files."""
    pairs = pairs_in(source.document)
    return None if pairs is None else Rows(cells_of(pairs), task=TASKS["pairs"])


def pairs_in(document: Any) -> list[dict[str, Any]] | None:
    """The list of pairs within a MUSTI document, or None if it is something else."""
    if isinstance(document, dict):
        return document["pairs"] if is_records(document.get("pairs")) else None
    if not is_records(document):
        return None
    first = document[0]
    is_test_file = first.keys() >= {"text", "language"} and re.match(URL, str(first.get("image")).strip())
    return document if "subtask1_label" in first or (is_test_file and "label" not in first) else None


def read_musti(path: Path) -> tuple[Any, list[dict[str, Any]] | None]:
    """Return a file's JSON document and the pairs that a submission must label. Any bare list of pairs is accepted."""
    document: Any = Source(path, str(path)).document if path.suffix.lower() == ".json" else None
    are_pairs = is_records(document) and document[0].keys() >= {"image", "text"} and "label" not in document[0]
    return document, document if are_pairs else pairs_in(document)


def write_musti(source: Path, predictions: Sequence[str], path: Path) -> None:
    """Write the MUSTI file `source` again, with `predictions` (one for each pair, in order) as its labels."""
    document, pairs = read_musti(Path(source))
    for pair, prediction in zip(pairs or [], predictions, strict=True):
        pair["subtask1_label"] = str(prediction)
    with output(Path(path)) as file:
        file.write(json.dumps(document, ensure_ascii=False, indent=2).encode() + b"\n")
