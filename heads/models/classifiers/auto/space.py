"""One backbone's features as the unit vectors that the kernel compares."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from featcache.accel.matmul import dots

LIFT = 0.5
"""A constant extra coordinate, in units of the typical length. It keeps rows apart that differ only in length."""
VIEW_DAMPING = 0.25


def fit_space(image: Tensor, views: Tensor | None) -> dict[str, Tensor]:
    """Fit the centring and scaling to raw `image` [rows, width] and `views` [rows, views, width], without labels."""
    space = {"rectified": (image >= 0).all()}
    values = _square_rooted(space, image)
    space["centre"] = _shrunk_mean(values)
    centred = values - space["centre"]
    if views is not None and (views != image[:, None]).any():
        space["damping"] = _damping((_square_rooted(space, views) - values[:, None]).flatten(0, 1))
        centred = dots(centred, space["damping"])
    length = centred.square().sum(1).mean().sqrt()
    space["length"] = length.where(length > 0, 1)
    return space


def embed(space: Mapping[str, Tensor], image: Tensor) -> Tensor:
    """[rows, width + 1] unit vectors."""
    return _lifted(_damped(space, _square_rooted(space, image) - space["centre"]) / space["length"])


def embed_directions(space: Mapping[str, Tensor], directions: Tensor) -> Tensor:
    """Like `embed`, for the points that lie a typical length from the centre in these `directions`."""
    return _lifted(F.normalize(_damped(space, directions)))


def _shrunk_mean(values: Tensor) -> Tensor:
    """The James-Stein estimate. If features are centred already, the mean of a few rows is only noise."""
    mean = values.mean(0)
    noise = (values - mean).square().sum() / max(len(values) * (len(values) - 1), 1)
    return mean * (1 - noise / mean.square().sum().clamp(min=1e-30)).clamp(min=0)


def _square_rooted(space: Mapping[str, Tensor], image: Tensor) -> Tensor:
    """Features that come out of a ReLU are skewed, and compare better by their square roots."""
    return image.relu().sqrt() if space["rectified"] else image


def _damping(moves: Tensor) -> Tensor:
    """[width, width]: shrinks the directions in which augmentation moves an image, since they say little of its class.

    To first order this is what training on the views does, and no view can stand in for its left-out image.
    """
    variances, directions = torch.linalg.eigh(dots(moves.T, moves.T))
    return (directions * (1 + VIEW_DAMPING * variances / variances.mean()).rsqrt()).T


def _damped(space: Mapping[str, Tensor], centred: Tensor) -> Tensor:
    return dots(centred, space["damping"]) if "damping" in space else centred


def _lifted(vectors: Tensor) -> Tensor:
    return F.normalize(F.pad(vectors, (0, 1), value=LIFT))
