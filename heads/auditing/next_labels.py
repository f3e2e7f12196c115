"""Which unlabelled images to label next: those that stand for many others, above all for images of rare classes.

This is greedy facility location. An image is covered as well as it is close to a labelled or a chosen one, and each
choice is the one that most improves the weighted cover. An image weighs more the rarer its likely classes are.
"""

import torch
from torch import Tensor

from ..models.classifiers.auto.examples import chunk_rows
from .distances import squared_distances

POOL = 4000
"""The choice is made among this many images, or twice as many as are wanted, drawn with a preference for rare classes."""
POWER = 1.0


def next_to_label(points: Tensor, labelled: Tensor, probabilities: Tensor, counts: Tensor, wanted: int) -> Tensor:
    """Positions in `points` [unlabelled, width], the most useful first.

    `labelled` [rows, width] may be empty. `probabilities` [unlabelled, classes] are those of classes with these
    `counts` of labelled rows. Each choice adds its probabilities to the counts, so that no rare class gets them all.
    """
    draws = torch.rand(len(points), generator=torch.Generator().manual_seed(0))
    pool = (draws / _rarity(probabilities, counts)).argsort(stable=True)[: max(POOL, 2 * wanted)]
    points, probabilities = points[pool], probabilities[pool]
    covered = points[:POOL]
    between = squared_distances(points, covered)
    gaps = between.amax(0)
    for part in labelled.split(chunk_rows(len(covered))) if len(labelled) else ():
        gaps = gaps.minimum(squared_distances(part, covered).amin(0))
    chosen: list[int] = []
    for _ in range(min(wanted, len(pool))):
        gains = (gaps - between).clamp_(min=0) @ _rarity(probabilities[:POOL], counts)
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        gaps, counts = gaps.minimum(between[best]), counts + probabilities[best]
    return pool[chosen]


def _rarity(probabilities: Tensor, counts: Tensor) -> Tensor:
    """[rows] the expected share by which a row would enlarge its classes. It is never quite zero."""
    return probabilities @ (counts + 1) ** -POWER + 1e-9
