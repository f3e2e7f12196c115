"""The state of a fine-tuning after its last complete epoch. It can be gigabytes, so tensors are written singly."""

import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from featcache.atomic_files import published
from featcache.progress import Progress

from ..runs.record import Point

_CURVE = "curve.json"


class Checkpoint:
    """A zip of .npy files. It has a folder of its own, so deleting that also clears what a killed writer left."""

    def __init__(self, folder: Path | None, progress: Progress = Progress()) -> None:
        self.folder, self._progress = None if folder is None or folder.is_symlink() else folder, progress

    def save(self, tensors: Mapping[str, Tensor], curve: list[Point]) -> None:
        if self.folder is None:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with published(self.folder / "state.zip") as file, zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_CURVE, TypeAdapter(list[Point]).dump_json(curve))
                for name, tensor in tensors.items():
                    with archive.open(name, "w", force_zip64=True) as member:
                        np.save(member, tensor.cpu().contiguous().numpy(), allow_pickle=False)
        except OSError as error:
            self._progress.warn(f"This epoch has no checkpoint: cannot write to {self.folder} ({error.strerror}).")

    def load(self, tensors: Mapping[str, Tensor]) -> list[Point]:
        """Fill `tensors` and return the curve. If the checkpoint is missing or damaged, fill nothing and return []."""
        if self.folder is None or not zipfile.is_zipfile(self.folder / "state.zip"):
            return []
        with zipfile.ZipFile(self.folder / "state.zip") as archive:
            if archive.testzip() is not None or set(archive.namelist()) != {_CURVE, *tensors}:
                return []
            for name, tensor in tensors.items():
                with archive.open(name) as member:
                    tensor.copy_(torch.from_numpy(np.lib.format.read_array(member, allow_pickle=False)))
            return TypeAdapter(list[Point]).validate_json(archive.read(_CURVE))

    def delete(self) -> None:
        if self.folder is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
