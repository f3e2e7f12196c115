"""What a run keeps of rows that a head did not train on, from which "unsure" and "none of these" get their thresholds.

Each file is named by its checksum, so variants that read the same features share their Gaussians.
"""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from featcache.store.shards import key_of

from ..evaluation.novelty import Gaussians
from .run import damaged

FOLDER = "thresholds"


@dataclass(frozen=True)
class HeldOut:
    """The last axis of each array is the rows."""

    confidence: np.ndarray
    wrong: np.ndarray
    groupings: np.ndarray
    """[ways, rows] the numbers of the groups by which the rows depend on each other."""
    signs: np.ndarray
    """[3, rows] the signs of novelty. Pairs have [0, rows]."""
    known: np.ndarray
    """False for a row that has only classes which the head lacked."""

    def __len__(self) -> int:
        return len(self.wrong)

    def only(self, rows: np.ndarray) -> Self:
        return type(self)(*(getattr(self, each.name)[..., rows] for each in fields(self)))

    def joined(self, other: Self) -> Self:
        names = (each.name for each in fields(self))
        return type(self)(*(np.concatenate([getattr(self, name), getattr(other, name)], -1) for name in names))


Stored = TypeVar("Stored", HeldOut, Gaussians)


def save_arrays(run: Path, arrays: HeldOut | Gaussians) -> str:
    """Return the checksum, by which `load_arrays` finds them."""
    content = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in vars(arrays).items()})
    (run / FOLDER).mkdir(exist_ok=True)
    _file(run, checksum := key_of(content)).write_bytes(content)
    return checksum


def load_arrays(run: Path, kind: type[Stored], checksum: str) -> Stored:
    if not re.fullmatch("[0-9a-f]{32}", checksum):  # a run may come from anyone, and must not name other files
        raise damaged(run / FOLDER)
    try:
        if key_of(content := _file(run, checksum).read_bytes()) == checksum:
            return kind(**safetensors.numpy.load(content))
    except (OSError, SafetensorError, TypeError):
        pass
    raise damaged(_file(run, checksum))


def _file(run: Path, checksum: str) -> Path:
    return run / FOLDER / f"{checksum}.safetensors"
