"""A head for retrieval: one linear map for the images, and one for the texts of the cache's first text encoder."""

import torch.nn.functional as F
from torch import nn

from featcache.heads import TrainedHead


class TwoMaps(TrainedHead):
    tasks = ("retrieval",)
    needs = ("texts",)

    def __init__(self, config, problem):
        super().__init__(config, problem)
        self.encoder, width = next(iter(problem.encoders("text").items()))
        self.images, self.texts = nn.Linear(problem.width, 128), nn.Linear(width, 128)

    def embed_images(self, batch):
        return 10 * F.normalize(self.images(batch.image))  # a cosine alone spans too little to be a logit

    def embed_texts(self, batch):
        windows = batch.extra[f"text:{self.encoder}"]  # [rows, windows, width]
        return F.normalize(self.texts(F.normalize(windows.sum(1))))
