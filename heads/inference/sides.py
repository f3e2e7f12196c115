"""Images alone, or texts alone, as a head for pairs reads them."""

import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch

from featcache.data.tables.columns import MAX_TEXT
from featcache.errors import FeatcacheError
from featcache.extraction.known_encoders import KnownEncoders
from featcache.progress import Progress
from featcache.store import Cache
from featcache.tasks import TASKS

from ..base import Head
from ..batch import Rows, is_of_text
from ..data.inputs import read_rows
from ..data.pair_inputs import read_texts
from ..training.galleries import Side
from .listed_images import listed_images


def cached_images(head: Head, cache: Cache, frame: pd.DataFrame, device: torch.device) -> Side:
    """The images of `frame`, whose index holds their positions in the cache."""
    problem = head.problem
    keys = [key for key in problem.sizes if not is_of_text(key)]
    return Side.images(head, read_rows(cache, frame, problem.backbones, keys, device))


def new_images(
    head: Head,
    known: KnownEncoders,
    images: Any,
    root: Path,
    held: Sequence[Cache],
    device: torch.device,
    progress: Progress,
) -> Side:
    """`images` are paths or PIL images, and must all be readable. What the `held` caches have is not encoded again."""
    with TemporaryDirectory(prefix="featcache-", ignore_cleanup_errors=True) as folder:
        table = listed_images(images, TASKS["single"], root.absolute(), Path(folder))
        cache = known.features(table, held, progress)
    for image, reason in cache.failures[["image", "reason"]].itertuples(index=False):
        raise FeatcacheError(f"The image {image} cannot be used ({reason}); give another.")
    return cached_images(head, cache, cache.table, device)


def new_texts(
    head: Head, known: KnownEncoders, texts: Any, held: Sequence[Cache], device: torch.device, progress: Progress
) -> Side:
    cells = pd.Series(_as_in_a_table(texts), dtype=str)
    cache = known.of_texts(cells.unique().tolist(), held, progress)
    numbers, columns = read_texts(cache, cells, head.problem.sizes, device)
    return Side.texts(head, Rows(torch.empty(len(cells), 0, device=device), numbers, extra=columns, texts=numbers))


def _as_in_a_table(texts: Any) -> list[str]:
    listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
    if not listed:
        raise FeatcacheError("The list of texts is empty; give at least one.")
    for number, text in enumerate(listed):
        if not isinstance(text, str) or not 0 < len(text.strip()) <= MAX_TEXT:
            raise FeatcacheError(
                f"Text {number} is {str(text)[:60]!r}, which cannot be matched; give strings of 1 to {MAX_TEXT:,} "
                "characters."
            )
    return [unicodedata.normalize("NFC", text.strip().encode(errors="replace").decode()) for text in listed]
