"""Turns distances between pairs into groups, without chaining look-alikes together.

Single linkage builds ever larger clusters, from the shortest link up. A cluster is a group if all its links are very
short, or if it stands apart: the next link out of it is clearly longer than the longest link within it. Copies stand
apart. Look-alikes do not, because among them there is always a next one that is nearly as close.
"""

from dataclasses import dataclass

import numpy as np

CERTAIN = 0.035
"""Links shorter than this always join copies, however close other images are."""
FARTHEST = 0.4
"""No group has a link longer than this."""
GAP = 1.6
"""A cluster stands apart if the next link out of it is at least this many times as long as its longest link."""
LARGEST_GROUP = 64


@dataclass(slots=True)
class Cluster:
    rows: list[int]
    longest: float = 0
    squares: float = 0
    weight: int = 0
    """`squares / weight` is the weighted mean square of the links. A link's weight is the number of images on its
    smaller side, so that the short links within several bursts do not hide the long links between them.
    """
    crowded: bool = False
    """Whether the cluster has met more look-alikes than a group can hold, and so has stopped growing."""

    def absorb(self, other: "Cluster", link: float) -> None:
        weight = min(len(self.rows), len(other.rows))
        self.squares += other.squares + weight * link**2
        self.weight += other.weight + weight
        self.rows += other.rows
        self.longest = link

    def is_group(self, next_link: float) -> bool:
        if self.longest < CERTAIN:
            return True
        # A small class can stand apart too, so the more images a cluster has, the closer they must be.
        tight = (self.squares / self.weight) ** 0.5 < FARTHEST * (2.8 / len(self.rows)) ** 0.43
        return tight and self.longest < min(FARTHEST, next_link / GAP)


def linked(count: int, first: np.ndarray, second: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """For each of `count` images, the lowest row of the largest group that it is in."""
    largest = min(LARGEST_GROUP, max(10, count // 2))
    groups, clusters = np.arange(count, dtype=np.int32), [Cluster([row]) for row in range(count)]

    def settle(cluster: Cluster, next_link: float) -> None:
        if len(cluster.rows) > 1 and not cluster.crowded and cluster.is_group(next_link):
            groups[cluster.rows] = min(cluster.rows)

    order = np.argsort(distances, kind="stable")[: np.count_nonzero(distances < GAP * FARTHEST)]
    for row, other, distance in zip(first[order], second[order], map(float, distances[order]), strict=True):
        kept, joining = clusters[row], clusters[other]
        if kept is joining:
            continue
        settle(kept, distance)
        settle(joining, distance)
        if kept.crowded or joining.crowded or len(kept.rows) + len(joining.rows) > largest:
            # Links below CERTAIN go on filling other clusters, so that a long video is cut into pieces.
            kept.crowded = joining.crowded = distance >= CERTAIN
            continue
        kept.absorb(joining, distance)
        for member in joining.rows:
            clusters[member] = kept
    for row, cluster in enumerate(clusters):
        if cluster.rows[0] == row:
            settle(cluster, np.inf)
    return groups
