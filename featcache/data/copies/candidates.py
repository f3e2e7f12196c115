"""Proposes, for each image, the few others that are most likely to be its copies.

An image is described by the low spatial frequencies of a window in its middle, plain and mirrored. Shifted and smaller
windows of each image are then looked up among those descriptors, so that one of them fits a cropped copy. The index is
an inverted file: k-means divides the descriptors into cells, and a window is compared with one cell's descriptors.
"""

from functools import cache
from itertools import product

import numpy as np

from featcache.data.copies.filters import batched, centres
from featcache.data.copies.thumbnails import SKETCH_SIDE

PAIR = np.dtype([("moving", np.int64), ("fixed", np.int64), ("warp", np.float32, (3, 3)), ("similarity", np.float32)])
"""Two images' rows, the warp that roughly aligns them, and the cosine of their descriptors."""

WINDOW = 0.82
FREQUENCIES = 8
SHIFTS = {
    (1, 1): (0, -0.11, 0.11, -0.22, 0.22),
    **dict.fromkeys([(0.88, 0.88), (0.76, 0.76), (0.96, 0.8), (0.8, 0.96)], (0, -0.1, 0.1)),
}
"""For each scale of a window's width and height, its shifts along either axis."""
VIEWS = np.array(
    [
        [[width, 0, x], [0, height, y], [0, 0, 1]]
        for (width, height), shifts in SHIFTS.items()
        for x, y in product(shifts, shifts)
    ],
    np.float32,
)
"""The warps that place the windows. The first leaves the window in the middle."""
MIRRORS = np.array([np.eye(3), np.diag([-1, 1, 1])], np.float32)
CANDIDATES = 6
MIN_SIMILARITY = 0.68
CELL_SIZE = 600
"""The smallest mean size of a cell. In large sets, the size and number of cells grow as the square root of the set."""


@cache
def projections() -> np.ndarray:
    """The matrices [views, pixels, width] that take a sketch to each window's sine transform."""
    frequencies = np.arange(1, FREQUENCIES + 1)

    def waves(scale: float, shift: float) -> np.ndarray:
        place = np.clip((centres(SKETCH_SIDE) - shift) / (scale * WINDOW), -1, 1)
        return np.sin(np.outer(place + 1, frequencies) * np.pi / 2)

    low = np.hypot(frequencies, frequencies[:, None]).ravel() < FREQUENCIES + 0.9
    return np.array([np.kron(waves(*view[1, 1:]), waves(*view[0, ::2]))[:, low] for view in VIEWS], np.float32)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors) + 1e-9)[..., None]


def descriptors(sketches: np.ndarray, projection: np.ndarray) -> np.ndarray:
    return unit(sketches.reshape(len(sketches), -1).astype(np.float32) @ projection)


def by_cell(vectors: np.ndarray, centroids: np.ndarray) -> list[np.ndarray]:
    """For each of the centroids, the rows of the vectors that are nearest to it."""
    cells = batched(lambda some: (some @ centroids.T).argmax(1), 1024, vectors)
    return np.split(np.argsort(cells, kind="stable"), np.bincount(cells, minlength=len(centroids)).cumsum()[:-1])


def k_means(vectors: np.ndarray, count: int) -> np.ndarray:
    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[: 40 * count]]
    centroids = sample[:count]
    for _ in range(5):
        centroids = unit(np.array([sample[rows].sum(0) for rows in by_cell(sample, centroids)]))
    return centroids


class Index:
    """An inverted file of descriptors. With n images, entry `row` is an image and entry `n + row` its mirror image."""

    def __init__(self, sketches: np.ndarray) -> None:
        self.sketches = sketches
        both = np.concatenate([sketches, sketches[:, :, ::-1]])
        self.entries = batched(lambda some: descriptors(some, projections()[0]), 4096, both)
        count = max(1, min(len(both) // CELL_SIZE, int(len(both) ** 0.5 / 1.5)))
        self.centroids = k_means(self.entries, count)
        # k-means cannot divide equal descriptors, and an unbounded cell of them would make the search quadratic.
        self.cells = [rows[: 8 * len(both) // count] for rows in by_cell(self.entries, self.centroids)]

    def nearest(self, windows: np.ndarray, own_groups: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each window's nearest entry outside its own group, and their similarity, which is 0 if there is none."""
        found, best = np.zeros(len(windows), np.intp), np.zeros(len(windows), np.float32)
        for cell, queries in zip(self.cells, by_cell(windows, self.centroids), strict=True):
            for start in range(0, len(queries) if len(cell) else 0, 512):
                rows = queries[start : start + 512]
                similarity = windows[rows] @ self.entries[cell].T
                np.copyto(similarity, 0, where=own_groups[rows, None] == groups[cell % len(groups)])
                columns = similarity.argmax(1)
                found[rows], best[rows] = cell[columns], similarity[np.arange(len(rows)), columns]
        return found, best

    def search(self, rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return up to `CANDIDATES` `PAIR`s for each of the rows, with at most one from each other group."""
        windows = descriptors(self.sketches[rows], projections()).reshape(len(VIEWS) * len(rows), -1)
        found, similarity = self.nearest(windows, np.tile(groups[rows], len(VIEWS)), groups)
        mirrored, others = np.divmod(found.reshape(len(VIEWS), -1), len(groups))
        similarity = similarity.reshape(len(VIEWS), -1)
        pairs = np.zeros((CANDIDATES, len(rows)), PAIR)
        for picks in pairs:
            views = similarity.argmax(0)
            best = views, np.arange(len(rows))
            picks["moving"], picks["fixed"], picks["similarity"] = rows, others[best], similarity[best]
            picks["warp"] = VIEWS[views] @ MIRRORS[mirrored[best]]
            similarity[groups[others] == groups[others[best]]] = 0
        return pairs[pairs["similarity"] > MIN_SIMILARITY]
