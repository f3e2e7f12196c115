"""Training rows whose features are wildly out of scale, as after a change of unit or with -9999 for "missing".

One such row would set the scale of all the others, and so leave a head at chance.
"""

import numpy as np
import torch
from torch import Tensor

WILD = 20
"""A row is an outlier beyond this many times the third quartile of the rows' distances from their median."""
SAMPLE = 512


def tame(image: Tensor, labels: Tensor) -> np.ndarray:
    """Move the outliers of `image` [rows, width] in to the usual distance, in place, and return their positions.

    A rare class may really lie far out. So a row is left alone if it is close to the other rows of its class, and that
    class has at least three rows.
    """
    centre, distances = _distances(image)
    usual = distances.sort().values[max(1, int(0.75 * len(image))) - 1]  # MPS lacks kthvalue in torch 2.8
    far = (distances > WILD * usual) & (usual > 0)
    for column in labels[far].any(0).nonzero()[:, 0]:
        if len(members := labels[:, column].nonzero()[:, 0]) > 2:
            within = _distances(image[members])[1]
            far[members[within <= WILD / 2 * within.median().maximum(usual)]] = False
    image[far] = (centre + (image[far] - centre) * (usual / distances[far])[:, None]).to(image.dtype)
    return far.nonzero()[:, 0].cpu().numpy()


def _distances(image: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' median [width], and their distances from it [rows]."""
    centre = image[:: max(1, len(image) // SAMPLE)].float().median(0).values
    return centre, torch.cat([torch.linalg.vector_norm(part - centre, dim=1) for part in image.split(256)])
