"""Training rows whose features are wildly out of scale, as after a change of unit or with -9999 for "missing".

One such row would set the scale of all the others, and so leave a head at chance.
"""

import numpy as np
import torch
from torch import Tensor

WILD = 10
"""A row is wild beyond this many times the distance from the centre that nine rows in ten stay within."""
SAMPLE = 512


def tame(image: Tensor) -> np.ndarray:
    """Draw the wild rows of `image` [rows, width] in to that distance, in place, and return their positions."""
    centre = image[:: max(1, len(image) // SAMPLE)].float().median(0).values
    distances = torch.cat([torch.linalg.vector_norm(part - centre, dim=1) for part in image.split(256)])
    usual = distances.kthvalue(max(1, int(0.9 * len(image)))).values
    wild = ((distances > WILD * usual) & (usual > 0)).nonzero()[:, 0]
    image[wild] = (centre + (image[wild] - centre) * (usual / distances[wild])[:, None]).to(image.dtype)
    return wild.cpu().numpy()
