"""Images in, features out: several backbones in one pass, with memory that does not grow with the images."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from threading import Event, Semaphore
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from featcache.data.copies import thumbnail
from featcache.data.images import BadImage
from featcache.data.images.ranges import PixelRange
from featcache.encoders.encoder import Backbone
from featcache.encoders.runtime.decoding import decode
from featcache.encoders.runtime.runner import Runner
from featcache.encoders.runtime.threads import batched, in_threads, worker_count
from featcache.errors import FeatcacheError
from featcache.progress import Progress

DRAFT_MARGIN = 2  # a large JPEG is decoded at no less than twice the input size; at that size itself, features drift
# Images that decode this quickly keep handing the GIL around, and more threads than this then slow each other down.
QUICK_SECONDS, QUICK_DECODERS = 0.004, 11

Slot = tuple[str, int | None]  # a backbone and a view's number; None is the plain image


class ImageSource(NamedTuple):
    key: str  # seeds the views
    read: Callable[[], bytes]  # called in a worker thread; may raise BadPicture or OSError
    pixel_range: PixelRange = "plain"


class Want(NamedTuple):
    """What to get from one backbone."""

    vector: bool = True
    grid: bool = False
    views: int = 0


@dataclass
class ImageBatch:
    """Finite float32 arrays by backbone, with a row for each of `keys`."""

    keys: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # the reason for each image that could not be read
    vectors: dict[str, np.ndarray] = field(default_factory=dict)  # [n, width]
    grids: dict[str, np.ndarray] = field(default_factory=dict)  # [n, cells, channels], row by row
    views: dict[str, np.ndarray] = field(default_factory=dict)  # [n, views, width]
    thumbnails: list[np.ndarray] = field(default_factory=list)  # uint8, by which near copies are found


class Outputs:
    """The shapes and precision of what a backbone gives, known before any image is read."""

    def __init__(self, backbone: Backbone, device: torch.device, exact: bool) -> None:
        self._plain = Runner(backbone, device, exact)
        self._gridded: Runner | None = None
        self._make_gridded = partial(Runner, backbone, device, exact, grid=True)
        self.width: int = self._plain.expected[0].shape[1]
        self.precision, self.reason = self._plain.precision, self._plain.reason

    @property
    def cells(self) -> int:
        return self.runner(grid=True).expected[1].shape[1]

    @property
    def channels(self) -> int:
        return self.runner(grid=True).expected[1].shape[2]

    def runner(self, grid: bool) -> Runner:
        if not grid:
            return self._plain
        if self._gridded is None:
            try:
                self._gridded = self._make_gridded()
            except (AttributeError, KeyError, RuntimeError, TypeError) as error:
                name = self._plain.backbone.name
                raise FeatcacheError(f"The backbone {name!r} gives no spatial grid; leave out --grid.") from error
        return self._gridded


class ImageEngine:
    def __init__(
        self,
        backbones: Sequence[Backbone],
        device: torch.device,
        *,
        exact: bool = False,
        progress: Progress = Progress(),
    ) -> None:
        self._device, self._exact = device, exact
        self._preprocessing = {backbone.name: backbone.preprocessing for backbone in backbones}
        self.outputs = {backbone.name: Outputs(backbone, device, self._exact) for backbone in backbones}
        self._quick_decoders, self._decoding_is_quick = Semaphore(QUICK_DECODERS), False
        self.seconds = {"reading": 0.0, "model": 0.0}  # wall time, shared out by what the threads were busy with
        for name, outputs in self.outputs.items():
            progress.note(f"Precision for {name}: {outputs.precision} ({outputs.reason}).")

    def encode(
        self, pictures: Iterable[ImageSource], wants: Mapping[str, Want] | None = None
    ) -> Generator[ImageBatch, None, None]:
        """Small batches in the order of `pictures`. By default, a vector from every backbone."""
        wants = dict.fromkeys(self.outputs, Want()) if wants is None else wants
        runners = [self.outputs[name].runner(want.grid) for name, want in wants.items()]  # made before threads start
        tasks = batched(pictures, max(runner.batch_size for runner in runners))
        busy, before, waited = np.zeros(2), np.array(list(self.seconds.values())), 0.0
        with closing(in_threads(partial(self._encode_batch, wants), tasks, worker_count(self._device))) as results:
            start = time.perf_counter()
            for batch, seconds in results:
                busy, waited = busy + seconds, waited + time.perf_counter() - start
                self.seconds["reading"], self.seconds["model"] = (before + waited * busy / busy.sum()).tolist()
                yield batch
                start = time.perf_counter()

    def _encode_batch(
        self, wants: Mapping[str, Want], pictures: list[ImageSource], stop: Event
    ) -> tuple[ImageBatch, tuple[float, float]]:
        """The batch, and the seconds spent reading and in the models."""
        start = time.perf_counter()
        with self._quick_decoders if self._decoding_is_quick else nullcontext():
            working = time.thread_time()
            batch, inputs = self._read(pictures, wants, stop)
            self._decoding_is_quick = time.thread_time() - working < QUICK_SECONDS * len(pictures)
        read = time.perf_counter()

        def run(name: str, view: int | None, grid: bool) -> list[np.ndarray]:
            if stop.is_set():
                raise CancelledError
            return self.outputs[name].runner(grid)(inputs[name, view])

        for name, want in wants.items():
            if want.vector or want.grid:
                outputs = run(name, None, want.grid)
                batch.vectors |= {name: outputs[0]} if want.vector else {}
                batch.grids |= {name: outputs[1]} if want.grid else {}
            if want.views:
                batch.views[name] = np.stack([run(name, view, grid=False)[0] for view in range(want.views)], axis=1)
        return batch, (read - start, time.perf_counter() - read)

    def _read(
        self, pictures: list[ImageSource], wants: Mapping[str, Want], stop: Event
    ) -> tuple[ImageBatch, dict[Slot, list[np.ndarray]]]:
        """The keys and failures, and the good images' pixels."""
        batch, inputs = ImageBatch(), defaultdict(list)
        for picture in pictures:
            if stop.is_set():
                raise CancelledError
            try:
                prepared, small = self._prepare(picture, wants)
                for slot, pixels in prepared.items():
                    inputs[slot].append(pixels)
                batch.thumbnails.append(small)
                batch.keys.append(picture.key)
            except (BadImage, OSError) as error:
                batch.failures[picture.key] = getattr(error, "strerror", None) or str(error)
        return batch, inputs

    def _prepare(self, picture: ImageSource, wants: Mapping[str, Want]) -> tuple[dict[Slot, np.ndarray], np.ndarray]:
        """The backbones' inputs, and the thumbnail."""
        data = picture.read()
        inputs: dict[Slot, np.ndarray] = {}
        decoded: dict[int | None, np.ndarray] = {}
        for name, want in wants.items():
            preprocessing = self._preprocessing[name]
            # Backbones of one input size share a decoding. Others get their own, so that none affects another.
            at_least = None if self._exact or not preprocessing.takes_drafts else DRAFT_MARGIN * max(preprocessing.size)
            if at_least not in decoded:
                decoded[at_least] = decode(data, at_least, picture.pixel_range)
            pixels = decoded[at_least]
            if (want.vector or want.grid) and self._exact:
                inputs[name, None] = np.asarray(preprocessing.centre(Image.fromarray(pixels)))
            elif want.vector or want.grid:
                inputs[name, None] = preprocessing.quick_centre(pixels)
            for view in range(want.views):
                inputs[name, view] = preprocessing.view(pixels, f"{picture.key}/{view}")
        return inputs, thumbnail(next(iter(decoded.values())))
