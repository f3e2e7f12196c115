"""Which unlabelled images to label next: those that stand for many others, above all for images of rare classes.

This is greedy facility location. An image is covered as well as it is close to a labelled or a chosen one, and each
choice is the one that most improves the weighted cover. An image weighs more the rarer its likely classes are.
"""

import torch
from torch import Tensor

from ..models.classifiers.auto.examples import chunk_rows
from .distances import squared_distances

POOL = 4000
"""The choice is among this many images, or as many as are wanted, drawn with a preference for rare classes."""


def next_to_label(points: Tensor, labelled: Tensor, probabilities: Tensor, counts: Tensor, wanted: int) -> Tensor:
    """Positions in `points` [unlabelled, width], the most useful first.

    `labelled` [rows, width] may be empty. `probabilities` [unlabelled, classes] are those of classes with these
    `counts` of labelled rows. Each choice adds its probabilities to the counts, so that no rare class gets them all.
    """
    draws = torch.rand(len(points), generator=torch.Generator().manual_seed(0))
    pool = (draws / _rarity(probabilities, counts)).argsort(stable=True)[: max(POOL, wanted)]
    points, probabilities = points[pool], probabilities[pool]
    covered = points[:POOL]
    between = squared_distances(points, covered)
    gaps = between.amax(0)
    for part in labelled.split(chunk_rows(len(covered))) if len(labelled) else ():
        gaps = gaps.minimum(squared_distances(part, covered).amin(0))
    savings = between.neg_().add_(gaps).clamp_(min=0)  # [pool, covered] how much a choice would narrow each gap
    chosen: list[int] = []
    for _ in range(min(wanted, len(pool))):
        gains = savings @ _rarity(probabilities[:POOL], counts)
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        savings.sub_(savings[best].clone()).clamp_(min=0)
        counts = counts + probabilities[best]
    return pool[chosen]


def _rarity(probabilities: Tensor, counts: Tensor) -> Tensor:
    """[rows] what a row's label is expected to be worth. A class's error goes as 1/n, so one more row saves 1/n²."""
    return (probabilities @ (counts + 1) ** -2).clamp(min=1e-20)
