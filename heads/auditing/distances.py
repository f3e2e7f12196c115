"""Distances between images, and the images that lie far from every class."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.accel.matmul import dots
from featcache.store import Cache

from ..data.outliers import SAMPLE
from ..group_blocks import by_size, mix_within, products_within
from ..models.classifiers.auto.examples import chunk_rows

FAR = 3.5
"""An image is an outlier beyond this robust z-score, which is the usual limit (Iglewicz and Hoaglin)."""
LEAST_ROWS = 20
"""Fewer rows than this say too little of what is usual."""
LONGEST = 5.0
"""No vector is longer than this many times the median, or one wild row would hide all other outliers."""
QUARTILE = 0.6745
"""The third quartile of the standard normal distribution."""


def image_points(cache: Cache, positions: np.ndarray, backbones: Sequence[str]) -> Tensor:
    """[rows, width] the backbones' final vectors side by side, each centred and with the same median length.

    A backbone's vectors are compared by direction. The length of imported features may mean something, and is kept.
    """
    parts = []
    for name in backbones:
        vectors = torch.from_numpy(cache.features(name, rows=positions))
        vectors = F.normalize(vectors) if cache.encoder(name).source else vectors
        vectors = vectors - vectors[:: max(1, len(vectors) // SAMPLE)].median(0).values
        lengths = torch.linalg.vector_norm(vectors, dim=1)
        parts.append((vectors / lengths[lengths > 0].median().nan_to_num(1)).renorm(2, 0, LONGEST))
    return torch.cat(parts, 1)


def squared_distances(left: Tensor, right: Tensor) -> Tensor:
    """[left, right]"""
    return (left.square().sum(1)[:, None] + right.square().sum(1) - 2 * dots(left, right)).clamp_(min=0)


def outlier_scores(points: Tensor, members: Tensor, groups: np.ndarray) -> np.ndarray:
    """[rows] how far each image is from the class nearest to it, as a robust z-score. NaN if there are too few rows.

    `members` [rows, classes] marks the rows that make up the classes. The distance to a class is the root mean square
    distance to its members in other groups. Unlike a distance to the nearest neighbours, it also exposes a cluster of
    similar junk. Each class has one more member that stands for all rows, so that a tiny class of junk excuses none.
    """
    known = members.any(1)
    if known.sum() < LEAST_ROWS:
        return np.full(len(points), np.nan)
    # With these, a dot product is a squared distance. The last coordinate of a sum of `seen` counts its members.
    squares, ones = points.square().sum(1, keepdim=True), torch.ones(len(points), 1)
    seen, step = torch.cat([points, squares, ones], 1), chunk_rows(members.shape[1])
    sums = sum(dots(own.T.float(), part.T) for own, part in zip(members.split(step), seen.split(step), strict=True))
    sums = sums + seen[known].mean(0)
    distances = torch.empty(len(points))
    for block in by_size(torch.from_numpy(groups), step):
        rows, size = block.flatten(), block.shape[1]
        asking, own = torch.cat([-2 * points[rows], ones[rows], squares[rows]], 1), members[rows].float()
        if size == len(rows):  # one group, which may be too large for a matrix of its pairs
            inside = dots(asking, dots(own.T, seen[rows].T))
        else:
            inside = mix_within(products_within(asking, seen[rows], size), own)
        counts = sums[:, -1] - own.unflatten(0, block.shape).sum(1).repeat_interleave(size, 0)
        distances[rows] = ((dots(asking, sums) - inside) / counts).amin(1)
    lengths = distances.clamp(min=0).sqrt().double().numpy()
    median, upper = np.quantile(lengths[known.numpy()], [0.5, 0.75])
    return (lengths - median) * QUARTILE / max(upper - median, 0.01 * median, 1e-6)
