"""Closed-form heads for retrieval. Each embeds images and texts apart, and a pair's score is their dot product."""

import torch.nn.functional as F
from torch import Tensor

from ...base import ClosedFormHead
from ...batch import Batch, Data
from ...config import LayerChoice, Layers, LayersConfig
from . import shared_space
from .bridge import readable_towers
from .pairs import Pairs, unit_images, unit_windows
from .regression import Fitted


class CosineRetriever(ClosedFormHead):
    """The mean cosine over the text towers, with a long text's windows averaged."""

    tasks = ("retrieval",)
    needs = ("tower",)
    learns = False

    def fit(self, data: Data) -> dict[str, Tensor]:
        return {}


class AutoRetrieverConfig(LayersConfig):
    layers: Layers = LayerChoice("auto")


class AutoRetriever(ClosedFormHead):
    """The space of `shared_space.py`, with each side's hubness as one more column."""

    Config = AutoRetrieverConfig
    tasks = ("retrieval",)
    needs = ("texts",)
    borrows = True

    def fit(self, data: Data) -> dict[str, Tensor]:
        fitted, pairs = Fitted({}), Pairs.to_learn(data)
        texts = readable_towers(
            fitted / "languages", pairs.texts, self.problem.towers, pairs.english, pairs.text_groups
        )
        matches = shared_space.Matches.of(pairs, texts, self.problem.towers)
        shared_space.fit(fitted, matches, data.untuned_fit.get("weights"))
        return fitted.tensors

    def embed_images(self, batch: Batch) -> Tensor:
        return shared_space.embed(Fitted(self.fitted), "images", unit_images(self.problem, batch))

    def likeness(self, batch: Batch) -> Tensor:
        return shared_space.points(Fitted(self.fitted), "images", unit_images(self.problem, batch))

    def embed_texts(self, batch: Batch) -> Tensor:
        fitted, windows = Fitted(self.fitted), unit_windows(self.problem, batch)
        texts = {name: F.normalize(each.sum(1)) for name, each in windows.items()}
        return shared_space.embed(fitted, "texts", readable_towers(fitted / "languages", texts, self.problem.towers))
