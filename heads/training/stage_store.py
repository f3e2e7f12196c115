"""Finished stages, kept by key so that none is trained twice. Any of the files may be deleted at any time."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import platformdirs
import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor

from featcache.atomic_files import published
from featcache.progress import Progress
from featcache.store.locks import system_lock
from featcache.store.stage_files import STAGES

from ..digest import digest
from ..runs.record import Point

_CURVE = "/curve"


@dataclass(frozen=True)
class Choice:
    """What a stage chooses on validation rows. The defaults apply if there are none."""

    progress: float = 1.0
    """The share of the epochs after which its weights were best."""
    shrinkage: float = 0.1
    """The factor by which the stage's `correction` layer is scaled."""
    scale: float = 1.0
    shift: float = 0.0
    """The calibration of a closed-form head on fine-tuned features."""


@dataclass(frozen=True)
class Finished:
    weights: Mapping[str, Tensor]
    curve: list[Point]
    choice: Choice = Choice()


_Notes = tuple[list[Point], Choice]


def serialised(weights: Mapping[str, Tensor]) -> bytes:
    """The weights as safetensors. Each is copied first, since that format refuses shared or strided tensors."""
    plain = {name: value.detach().cpu().clone(memory_format=torch.contiguous_format) for name, value in weights.items()}
    return safetensors.torch.save(plain)


class StageStore:
    """Each file holds a hash of its key and content, then safetensors. If the hash is wrong, the stage trains again."""

    def __init__(self, folder: Path | None, progress: Progress | None = Progress()) -> None:
        """With no `folder`, nothing is kept. `folder` also becomes None after the first failure to write a stage."""
        self.folder, self._progress = folder, progress
        self.reused = self.trained = 0

    @classmethod
    def beside(cls, cache: Path, progress: Progress) -> Self:
        folder = cache / STAGES
        with suppress(OSError):
            if not folder.is_symlink():
                folder.mkdir(exist_ok=True)
                if os.access(folder, os.W_OK):
                    return cls(folder, progress)
        folder = platformdirs.user_cache_path("featcache") / STAGES
        progress.note(f"Keeping finished stages in {folder}, as they cannot be written inside the cache.")
        return cls(folder, progress)

    def get(self, key: str, train: Callable[[], Finished]) -> Finished:
        """The stage with this key, trained now unless it is stored or another process is training it."""
        if self.folder is None:
            self.trained += 1
            return train()
        path, lock = self.folder / key, self.folder / f"{key}.lock"
        with ExitStack() as held:
            with suppress(OSError):  # without the lock, the worst is that two processes do the same work
                self.folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(system_lock(lock))
            if stored := self._read(path):
                self.reused += 1
                with suppress(OSError):
                    os.utime(path)  # the stages that were used last are pruned last
                return stored
            finished = train()
            self.trained += 1
            self._write(path, finished)
            return finished

    def _read(self, path: Path) -> Finished | None:
        if path.is_symlink() or not path.is_file():
            return None
        with path.open("rb") as file:
            checksum, content = file.read(32), file.read()
        if checksum != digest(path.name, content).encode():
            return None
        weights = safetensors.torch.load(content)
        return Finished(weights, *TypeAdapter(_Notes).validate_json(weights.pop(_CURVE).numpy().tobytes()))

    def _write(self, path: Path, finished: Finished) -> None:
        notes = bytearray(TypeAdapter(_Notes).dump_json((finished.curve, finished.choice)))
        content = serialised({**finished.weights, _CURVE: torch.frombuffer(notes, dtype=torch.uint8)})
        try:
            with published(path) as file:
                file.write(digest(path.name, content).encode() + content)
        except OSError as error:
            if self._progress:
                cause = f"cannot write to {self.folder} ({error.strerror})"
                self._progress.warn(f"Finished stages are not being kept: {cause}.")
            self.folder = None
