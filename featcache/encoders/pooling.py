"""From token states to one vector, as a sentence-transformers folder prescribes, or else by their mean."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from featcache.encoders.files import read_config

# The flags of older configs, in the order in which their results are joined.
FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
ACTIVATIONS = {"Tanh": nn.Tanh, "Identity": nn.Identity}


class Pooling(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.modes, self.dense, self.normalise = ["mean"], nn.Sequential(), False

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        """`states` [n, length, hidden] and `mask` [n, length], padded on the right, to [n, width]."""
        vectors = torch.cat([_pool(mode, states.float(), mask[..., None].float()) for mode in self.modes], 1)
        if len(self.dense):
            vectors = self.dense(vectors.to(states.dtype)).float()
        return nn.functional.normalize(vectors) if self.normalise else vectors


def read_pooling(folder: Path) -> tuple[Pooling, list[Path]]:
    """The pooling of the model in `folder`, and the files that describe it."""
    pooling, files = Pooling(), [folder / "modules.json", folder / "sentence_bert_config.json"]
    for step in read_config(files[0]):
        kind, home = step["type"].rpartition(".")[2], folder / step["path"]
        config = read_config(home / "config.json")
        if kind == "Pooling":
            modes = config.get("pooling_mode") or [FLAGS[flag] for flag in FLAGS if config.get(f"pooling_mode_{flag}")]
            if not modes:
                raise ValueError(f"{step['path']}/config.json is missing or names no pooling")
            pooling.modes = [modes] if isinstance(modes, str) else modes
            files.append(home / "config.json")
        elif kind == "Dense":
            linear = nn.Linear(config["in_features"], config["out_features"], config["bias"])
            nn.ModuleDict({"linear": linear}).load_state_dict(load_file(home / "model.safetensors"))
            pooling.dense.extend([linear, ACTIVATIONS[config["activation_function"].rpartition(".")[2]]()])
            files += [home / "config.json", home / "model.safetensors"]
        elif kind == "Normalize":
            pooling.normalise = True
        elif kind != "Transformer":
            raise ValueError(f"its step {kind} is not supported")
    return pooling.eval(), [file for file in files if file.is_file()]


def _pool(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    match mode:
        case "cls":
            return states[:, 0]
        case "lasttoken":
            return states.take_along_dim(mask.sum(1, keepdim=True).long() - 1, 1)[:, 0]
        case "max":
            return states.masked_fill(mask == 0, -torch.inf).amax(1)
        case "mean" | "weightedmean":
            weights = mask if mode == "mean" else mask * mask.cumsum(1)
            return (states * weights).sum(1) / weights.sum(1)
        case "mean_sqrt_len_tokens":
            return (states * mask).sum(1) / mask.sum(1).sqrt()
    raise ValueError(f"its pooling {mode!r} is not supported")
