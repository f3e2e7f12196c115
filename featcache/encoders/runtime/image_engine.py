"""Images in, features out: several backbones in one pass, with memory that does not grow with the images."""

import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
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
from featcache.encoders.runtime.threads import batched, in_threads, until, worker_count
from featcache.errors import FeatcacheError, cause_of
from featcache.kinds import Setting, feature_kind
from featcache.progress import Progress

DRAFT_MARGIN = 2  # a large JPEG is decoded at no less than twice the input size; at that size itself, features drift
# Images that decode this quickly keep handing the GIL around, and more threads than this then slow each other down.
QUICK_SECONDS, QUICK_DECODERS = 0.004, 11

Input = tuple[str, int | None]
"""A backbone's name, and the number of a random view or None for the image itself."""
Wants = Mapping[str, Mapping[str, Setting]]
"""For each backbone by name, the feature kinds to compute and their settings."""


class ImageSource(NamedTuple):
    key: str  # seeds the views
    read: Callable[[], bytes]  # called in a worker thread; may raise BadImage or OSError
    pixel_range: PixelRange = "plain"


@dataclass
class ImageBatch:
    """What the engine made of a few images. `features` and `thumbnails` have an entry for each of `keys`."""

    keys: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # the reason for each image that could not be read
    features: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)  # [n, k, width], by backbone and kind
    thumbnails: list[np.ndarray] = field(default_factory=list)  # uint8, by which near copies are found


class ImageEngine:
    def __init__(
        self,
        backbones: Sequence[Backbone],
        device: torch.device,
        *,
        exact: bool = False,
        expected: Wants | None = None,
        progress: Progress = Progress(),
    ) -> None:
        """If the kinds that will be wanted are `expected`, each backbone is made ready only once."""
        self._device, self._exact = device, exact
        self.runners = {each.name: self._runner(each, (expected or {}).get(each.name, {})) for each in backbones}
        self._quick_decoders, self._decoding_is_quick = Semaphore(QUICK_DECODERS), False
        self.seconds = {"reading": 0.0, "model": 0.0}  # wall time, shared out by what the threads were busy with
        for name, runner in self.runners.items():
            progress.note(f"Precision for {name}: {runner.precision} ({runner.reason}).")

    def encode(self, images: Iterable[ImageSource], wants: Wants | None = None) -> Generator[ImageBatch, None, None]:
        """Yield small batches in the order of `images`. By default they hold the vectors of every backbone."""
        wants = wants or {name: {"vectors": True} for name in self.runners}
        passes = self._passes(wants)
        tasks = batched(images, max(runner.batch_size for runner in passes.values()))
        work = partial(self._encode_batch, wants, passes)
        busy, before, waited = np.zeros(2), np.array(list(self.seconds.values())), 0.0
        with closing(in_threads(work, tasks, worker_count(self._device))) as results:
            start = time.perf_counter()
            for batch, seconds in results:
                busy, waited = busy + seconds, waited + time.perf_counter() - start
                self.seconds["reading"], self.seconds["model"] = (before + waited * busy / busy.sum()).tolist()
                yield batch
                start = time.perf_counter()

    def shapes(self, wants: Wants) -> list[tuple[int, ...]]:
        """The shape [k, width] of each wanted feature of one image. No image is read."""
        batch, _ = self._encode_batch(wants, self._passes(wants), [], Event())
        return [features.shape[1:] for features in batch.features.values()]

    def _passes(self, wants: Wants) -> dict[Input, Runner]:
        """One forward pass for each input that some kind reads. It computes all the kinds that read that input."""
        for name, kinds in wants.items():
            if not _computed(kinds).items() <= (runner := self.runners[name]).extras.items():
                self.runners[name] = self._runner(runner.backbone, {**runner.extras, **kinds})
        return {
            (name, view): self.runners[name]
            for name, kinds in wants.items()
            for kind, setting in kinds.items()
            for view in feature_kind(kind).inputs(setting)
        }

    def _runner(self, backbone: Backbone, kinds: Mapping[str, Setting]) -> Runner:
        try:
            return Runner(backbone, self._device, self._exact, _computed(kinds))
        except (AttributeError, KeyError, RuntimeError, TypeError) as error:
            if not (asked := [kind for kind in _computed(kinds) if kind != "layers"]):
                raise
            options = " and ".join(feature_kind(kind).option.format(name=kind) for kind in asked)
            raise FeatcacheError(
                f"The backbone {backbone.name!r} gives no {' or '.join(asked)} ({cause_of(error)}); "
                f"leave out {options}."
            ) from error

    def _encode_batch(
        self, wants: Wants, passes: Mapping[Input, Runner], images: list[ImageSource], stop: Event
    ) -> tuple[ImageBatch, tuple[float, float]]:
        """The batch, and the seconds that were spent on reading and in the models."""
        start, batch, pixels = time.perf_counter(), ImageBatch(), []
        with self._quick_decoders if self._decoding_is_quick else nullcontext():
            working = time.thread_time()
            for image in until(stop, images):
                try:
                    prepared, small = self._prepare(image, passes)
                    pixels.append(prepared)
                    batch.thumbnails.append(small)
                    batch.keys.append(image.key)
                except (BadImage, OSError) as error:
                    batch.failures[image.key] = getattr(error, "strerror", None) or str(error)
            self._decoding_is_quick = time.thread_time() - working < QUICK_SECONDS * len(images)
        read, outputs = time.perf_counter(), {}
        for key, runner in until(stop, passes.items()):
            outputs[key] = dict(zip(["vectors", *runner.extras], runner([each[key] for each in pixels]), strict=True))
        for name, kinds in wants.items():
            for kind, setting in kinds.items():
                output = "vectors" if feature_kind(kind).pooled else kind
                parts = [outputs[name, view][output] for view in feature_kind(kind).inputs(setting)]
                batch.features[name, kind] = np.concatenate(parts, axis=1)
        return batch, (read - start, time.perf_counter() - read)

    def _prepare(self, image: ImageSource, inputs: Iterable[Input]) -> tuple[dict[Input, np.ndarray], np.ndarray]:
        """One image's pixels for each of `inputs`, and its thumbnail."""
        data = image.read()
        prepared: dict[Input, np.ndarray] = {}
        decoded: dict[int | None, np.ndarray] = {}
        for name, view in inputs:
            preprocessing = self.runners[name].backbone.preprocessing
            # Backbones of one input size share a decoding. Others get their own, so that none affects another.
            at_least = None if self._exact or not preprocessing.takes_drafts else DRAFT_MARGIN * max(preprocessing.size)
            if at_least not in decoded:
                decoded[at_least] = decode(data, at_least, image.pixel_range)
            if view is not None:
                prepared[name, view] = preprocessing.view(decoded[at_least], f"{image.key}/{view}")
            elif self._exact:
                prepared[name, view] = np.asarray(preprocessing.centre(Image.fromarray(decoded[at_least])))
            else:
                prepared[name, view] = preprocessing.quick_centre(decoded[at_least])
        return prepared, thumbnail(next(iter(decoded.values())))


def _computed(kinds: Mapping[str, Setting]) -> dict[str, Setting]:
    """The kinds that need more than the pooled vectors."""
    return {kind: setting for kind, setting in kinds.items() if not feature_kind(kind).pooled}
