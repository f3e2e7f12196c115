"""A fitted head in a folder: `weights.safetensors`, and `head.json` with its problem and the weights' checksum."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from pydantic import TypeAdapter

from featcache.errors import FeatcacheError
from featcache.torch_lock import TORCH_STATE

from ..base import ClosedFormHead, Head
from ..batch import Problem
from ..config import Config
from ..digest import digest
from ..runs.run import damaged
from ..training.stage_store import serialised


@dataclass(frozen=True)
class _Description:
    problem: Problem
    checksum: str


def save_head(head: Head, folder: Path) -> str:
    """Save the head, and return the checksum of `head.json` for the run's record."""
    content = serialised(head.fitted | _mixer_state(head) if isinstance(head, ClosedFormHead) else head.state_dict())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights.safetensors").write_bytes(content)
    description = TypeAdapter(_Description).dump_json(_Description(head.problem, digest(content)))
    (folder / "head.json").write_bytes(description)
    return digest(description)


def _mixer_state(head: Head) -> dict[str, torch.Tensor]:
    return head.layer_mixer.state_dict(prefix="layer_mixer.") if head.layer_mixer else {}


def changed_description(folder: Path) -> FeatcacheError:
    return FeatcacheError(f"{folder / 'head.json'} has changed since training; copy the run again, or train it again.")


def load_head(
    kind: type[Head], config: Config, folder: Path, device: torch.device, checksum: str | None = None
) -> Head:
    try:
        description = TypeAdapter(_Description).validate_json(text := (folder / "head.json").read_bytes())
        content = (folder / "weights.safetensors").read_bytes()
    except (OSError, ValueError):
        raise damaged(folder) from None
    if checksum not in (None, digest(text)):
        raise changed_description(folder)
    if digest(content) != description.checksum:
        raise damaged(folder / "weights.safetensors")
    weights = {name: value.to(device) for name, value in safetensors.torch.load(content).items()}
    with TORCH_STATE, torch.random.fork_rng([]):
        head = kind(config, description.problem).to(device)
    if isinstance(head, ClosedFormHead):
        for name, buffer in _mixer_state(head).items():
            buffer.copy_(weights.pop(name))
        head.fitted = weights
        return head.eval()
    try:
        head.load_state_dict(weights)
    except RuntimeError:
        raise FeatcacheError(
            f"The weights in {folder} do not fit {kind.__name__}; give the head's code as it was in training."
        ) from None
    return head.eval()
