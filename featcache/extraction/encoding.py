"""Running the encoders on what a cache lacks. The only module of extraction that imports torch."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd

from featcache.data.images.ranges import PixelRange
from featcache.devices import choose_device
from featcache.encoders.encoder import Backbone, TextEncoder
from featcache.encoders.runtime.image_engine import ImageEngine, ImageSource
from featcache.encoders.runtime.text_engine import TextEngine
from featcache.extraction.forecast import bar_with_forecast
from featcache.extraction.missing_items import ImageWork
from featcache.extraction.scanning import read_image, refuse_mostly_failed, set_aside
from featcache.kinds import Setting
from featcache.progress import Progress
from featcache.store import EncoderRecord
from featcache.store.index import thumbnail_shelf
from featcache.store.shards import EXACT, text_keys
from featcache.store.writer import Writer, stored_bytes

_STRINGS_A_STEP = 256  # words or class names that are encoded before the writer may publish them
_BYTES_A_TOKEN = 3  # a token is about a Chinese character or a short piece of a word, in UTF-8


class Encoders(Protocol):
    """Records by name, and the models that they stand for."""

    backbones: dict[str, EncoderRecord]
    text_encoders: dict[str, EncoderRecord]

    def backbone(self, name: str) -> Backbone: ...

    def text_encoder(self, name: str) -> TextEncoder: ...


class Encoding:
    def __init__(
        self, encoders: Encoders, device: str, exact: bool, seconds: dict[str, float], progress: Progress, engines: dict
    ) -> None:
        """The engines that are made ready are kept in `engines`, with which a later `Encoding` can go on."""
        self._encoders, self._exact, self._seconds, self._progress = encoders, exact, seconds, progress
        self._device, reason = choose_device(device)
        self._engines = engines
        progress.note(f"Computing on {self._device}: {reason}.")

    def size(self, images: list[ImageWork], texts: dict[str, dict[str, list[str]]]) -> int:
        """About how many bytes the work will add."""
        size = 0
        for wants, files in images:
            size += len(files) * sum(stored_bytes(1, k * width) for k, width in self._engine(images).shapes(wants))
        for name, lacking in texts.items():
            record = self._encoders.text_encoders[name]
            for kind, strings in lacking.items():
                if kind == "layers":
                    count = sum(int(np.prod(record.layer_shapes[tensor])) for tensor in strings)
                elif kind == "tokens":
                    count = record.width * sum(len(text.encode()) // _BYTES_A_TOKEN + 2 for text in strings)
                else:
                    count = record.width * len(strings)
                size += stored_bytes(len(strings), count)
        return size

    def images(
        self, writer: Writer, todo: list[ImageWork], rows: pd.DataFrame, root: Path, pixel_range: PixelRange
    ) -> int:
        """Encode and store images, and return how many. The `rows` of unreadable ones are set aside, in place."""
        reasons = dict[str, str]()
        counts = rows["picture"][rows["reason"] == ""].value_counts()
        usable = counts.sum()
        with closing(self._batches(writer, todo, root, pixel_range)) as batches:
            for failures in batches:
                reasons |= failures
                usable -= sum(counts[key] for key in failures)
                if 2 * usable < len(rows):
                    set_aside(rows, reasons)
                    refuse_mostly_failed(rows, root)
        writer.publish()
        set_aside(rows, reasons)
        return sum(len(work.files) for work in todo) - len(reasons)

    def _batches(
        self, writer: Writer, todo: list[ImageWork], root: Path, pixel_range: PixelRange
    ) -> Generator[dict[str, str], None, None]:
        """For each batch that is stored, yield the reasons why any of its images could not be read."""
        engine = self._engine(todo)
        before, thumbnails = dict(engine.seconds), writer.shelf(thumbnail_shelf(pixel_range))
        total = sum(len(work.files) for work in todo)
        with bar_with_forecast(self._progress, "Images", total, engine.runners, self._device) as advance:
            for lacking, files in todo:
                images = (ImageSource(key, partial(read_image, root / files[key], key), pixel_range) for key in files)
                new = set(compress(files, thumbnails.lacks(list(files))))
                with closing(engine.encode(images, lacking)) as batches:
                    for batch in batches:
                        wanted = [key in new for key in batch.keys]
                        small = [pixels[None] for pixels in compress(batch.thumbnails, wanted)]
                        writer.add(thumbnail_shelf(pixel_range), EXACT, list(compress(batch.keys, wanted)), small)
                        for (name, kind), items in batch.features.items():
                            shelf = replace(self._encoders.backbones[name], pixel_range=pixel_range).shelf(kind)
                            writer.add(shelf, engine.runners[name].precision, batch.keys, items)
                        yield batch.failures
                        advance(len(batch.keys) + len(batch.failures))
        for part in before:
            self._seconds[part] += engine.seconds[part] - before[part]

    def texts(self, writer: Writer, name: str, lacking: dict[str, list[str]]) -> None:
        start, writing = time.perf_counter(), writer.seconds
        model, record = self._encoders.text_encoder(name), self._encoders.text_encoders[name]
        if (tensors := lacking.get("layers")) and record.text_layer is not None:
            weights = model.remaining_layers(record.text_layer)[1]
            writer.add(record.shelf("layers"), EXACT, text_keys(tensors), [weights[t].reshape(-1, 1) for t in tensors])

        if record.identity not in self._engines:
            self._engines[record.identity] = TextEngine(model, self._device, exact=self._exact, progress=self._progress)
        engine = self._engines[record.identity]
        classes = partial(engine.class_vectors, prompts=record.prompts)
        short: dict[str, Callable] = {"words": engine.vectors, "classes": classes}
        texts = list(dict.fromkeys(lacking.get("texts", []) + lacking.get("tokens", [])))
        total = len(texts) + sum(len(lacking.get(kind, ())) for kind in short)
        with bar_with_forecast(
            self._progress, f"Texts, {name}", total, [name] * model.is_tower, self._device
        ) as advance:
            for kind, encode in short.items():
                for at in range(0, len(lacking.get(kind, ())), _STRINGS_A_STEP):
                    strings = lacking[kind][at : at + _STRINGS_A_STEP]
                    writer.add(record.shelf(kind), engine.precision, text_keys(strings), encode(strings)[:, None])
                    advance(len(strings))
            windowed = 0
            for batch in engine.encode(texts, record.text_layer if "tokens" in lacking else None) if texts else ():
                keys = text_keys(texts[position] for position in batch.positions)
                if "texts" in lacking:
                    writer.add(record.shelf("texts"), engine.precision, keys, batch.windows)
                if "tokens" in lacking:
                    writer.add(record.shelf("tokens"), engine.precision, keys, batch.states)
                windowed += sum(len(windows) > 1 for windows in batch.windows)
                advance(len(keys))
        if windowed:
            self._progress.note(f"{windowed:,} texts are longer than {name} takes, and were encoded in windows.")
        self._seconds["model"] += time.perf_counter() - start - (writer.seconds - writing)

    def _engine(self, todo: list[ImageWork]) -> ImageEngine:
        expected: dict[str, dict[str, Setting]] = defaultdict(dict)
        for name, kinds in (pair for work in todo for pair in work.lacking.items()):
            expected[name] |= kinds
        if (names := tuple(sorted(expected))) not in self._engines:
            backbones = [self._encoders.backbone(name) for name in names]
            self._engines[names] = ImageEngine(
                backbones, self._device, exact=self._exact, expected=expected, progress=self._progress
            )
        return self._engines[names]
