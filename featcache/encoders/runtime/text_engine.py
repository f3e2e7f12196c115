"""Texts in, vectors and token states out. Texts of one length run together, so little padding is computed."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from threading import Event

import numpy as np
import torch
from torch import nn

from featcache.accel.matmul import QuickLayers
from featcache.encoders.encoder import TextEncoder
from featcache.encoders.runtime import precision
from featcache.encoders.runtime.threads import batched, in_threads, until, worker_count
from featcache.errors import FeatcacheError
from featcache.progress import Progress

PROMPTS = ("a photo of a {}.", "an image of the {}.", "an image of {}.", "{}")
SAMPLES = ("A brown dog runs along the beach with a stick.", "Zwei Kinder spielen im Schnee.")
CPU_TOKENS, GPU_TOKENS = 768, 16_384  # in one model call
SORTED_TOGETHER = 16_384  # texts; bounds the memory that their token ids take

Text = tuple[int, list[list[int]]]  # a position, and the ids of each window


@dataclass
class TextBatch:
    positions: list[int] = field(default_factory=list)  # among the texts given
    windows: list[np.ndarray] = field(default_factory=list)  # float32 [windows, width] for each
    states: list[np.ndarray] = field(default_factory=list)  # float32 [tokens, hidden]: its windows end to end


class TextEngine:
    def __init__(
        self, encoder: TextEncoder, device: torch.device, *, exact: bool = False, progress: Progress = Progress()
    ) -> None:
        self.encoder, self._device, self._exact = encoder, device, exact
        self._tokens = CPU_TOKENS if device.type == "cpu" else GPU_TOKENS
        self._module = precision.converted(encoder.module, device, torch.float32)
        dtype, reason = torch.float32, "as asked"
        if not exact:
            self._module, dtype, reason = precision.choose_fastest(
                device, self._module, lambda half, _: precision.converted(encoder.module, device, half), self._cosine_of
            )
        self.precision = precision.LABELS[dtype]
        progress.note(f"Precision for {encoder.name} on text: {self.precision} ({reason}).")

    def encode(self, texts: Sequence[str], layer: int | None = None) -> Generator[TextBatch, None, None]:
        """Yield every text once, in no particular order.

        Unless `layer` is None, the batches also hold the token states after that many layers.
        """
        if layer is not None and (self.encoder.is_tower or not 0 <= layer <= self.encoder.layers):
            fix = "use a BERT-like encoder" if self.encoder.is_tower else f"choose from 0 to {self.encoder.layers}"
            raise FeatcacheError(f"The text encoder {self.encoder.name!r} has no states at layer {layer}; {fix}.")
        threads = worker_count(self._device) if self._device.type == "cpu" else 1
        with closing(in_threads(partial(self._encode_batch, layer), self._tasks(texts), threads)) as batches:
            yield from batches

    def vectors(self, texts: Sequence[str]) -> np.ndarray:
        """float32 [texts, width], in order: the mean over each text's windows."""
        vectors = np.empty((len(texts), self.encoder.width), np.float32)
        for batch in self.encode(texts):
            vectors[batch.positions] = [windows.mean(0) for windows in batch.windows]
        return vectors

    def class_vectors(self, names: Sequence[str], prompts: Sequence[str] = ()) -> np.ndarray:
        """float32 [names, width]. A tower was trained on captions, so it reads each name inside `prompts`."""
        prompts = (prompts or PROMPTS) if self.encoder.is_tower else ("{}",)
        spoken = [" ".join(name.replace("_", " ").replace("-", " ").split()) or name for name in names]
        vectors = self.vectors([prompt.replace("{}", name) for name in spoken for prompt in prompts])
        return vectors.reshape(len(names), len(prompts), self.encoder.width).mean(1)

    def _cosine_of(self, module: nn.Module) -> float:
        samples = [windows[0] for windows in self.encoder.windows.split(SAMPLES)]
        return precision.lowest_cosine(self._run(module, samples, None)[0], self._run(self._module, samples, None)[0])

    def _length(self, windows: Sequence[list[int]]) -> int:
        return self.encoder.windows.padded_length(max(map(len, windows)))

    def _tasks(self, texts: Sequence[str]) -> Iterator[list[Text]]:
        def shape(text: Text) -> tuple[int, int]:
            return len(text[1]), self._length(text[1])

        for start in range(0, len(texts), SORTED_TOGETHER):
            split = enumerate(self.encoder.windows.split(texts[start : start + SORTED_TOGETHER]), start)
            for (count, length), alike in groupby(sorted(split, key=shape, reverse=True), shape):
                yield from batched(alike, max(1, self._tokens // (count * length)))

    def _encode_batch(self, layer: int | None, texts: list[Text], stop: Event) -> TextBatch:
        rows = [ids for _, windows in texts for ids in windows]
        vectors, states = [], []
        for part in until(stop, batched(rows, max(1, self._tokens // self._length(rows)))):
            # float16 can overflow on a text unlike the samples.
            for module in (self._module, self.encoder.module):
                pooled, tokens = self._run(module, part, layer)
                if all(np.isfinite(array).all() for array in (pooled, *tokens)):
                    break
            else:
                raise precision.not_finite(self.encoder.name)
            vectors.append(pooled)
            states += tokens
        joined = [np.concatenate(windows) for windows in batched(states, len(rows) // len(texts))]
        return TextBatch([position for position, _ in texts], np.split(np.concatenate(vectors), len(texts)), joined)

    @torch.inference_mode()
    def _run(self, module: nn.Module, rows: list[list[int]], layer: int | None) -> tuple[np.ndarray, list[np.ndarray]]:
        length, device = self._length(rows), next(module.parameters()).device
        ids = torch.tensor([row + [self.encoder.windows.pad] * (length - len(row)) for row in rows])
        mask = (torch.arange(length) < torch.tensor([len(row) for row in rows])[:, None]).long()
        with QuickLayers() if device.type == "cpu" and not self._exact else nullcontext():
            vectors, states = self.encoder.forward(module, ids.to(device), mask.to(device), layer)
        if states is None:
            return vectors.float().cpu().numpy(), []
        padded = states.float().cpu().numpy()
        return vectors.float().cpu().numpy(), [row[: len(real)] for row, real in zip(padded, rows, strict=True)]
