"""Kernel ridge regression on unit vectors, with leave-one-out predictions for any penalty from one factorisation.

The kernel is exp(cos - 1), taken as a linear part cos/e and a curved part (exp(cos) - cos)/e. Every fitted function
is linear in `design`: the vector itself, and the curved part at some landmarks. With all examples as landmarks that
is exact. With fewer (Nyström's method) only the curved part is approximated, and the cost is linear in examples.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from featcache.products import dots

FLOOR = 2e-3
"""Eigenvalues of a kernel matrix below this are float32's rounding."""


def design(points: Tensor, landmarks: Tensor) -> Tensor:
    """[points, width + landmarks]"""
    return torch.cat([points, _curved(dots(points, landmarks))], 1)


def _curved(cosines: Tensor) -> Tensor:
    return (cosines.exp() - cosines).div_(math.e)


@dataclass(frozen=True)
class Ridge:
    """The regression in coordinates where the training examples' Gram matrix is diagonal."""

    landmarks: Tensor
    basis: Tensor
    """[coordinates, width + landmarks]: from `design` to the coordinates."""
    spectrum: Tensor
    """[coordinates] the Gram matrix's diagonal."""
    moments: Tensor
    """[targets, coordinates]: targets times coordinates, summed over the training examples."""

    @classmethod
    def exact(cls, points: Tensor, targets: Tensor) -> Self:
        values, vectors = torch.linalg.eigh((dots(points, points) - 1).exp())
        scales = values.clamp(min=FLOOR).rsqrt()
        dual = (vectors * scales).T
        basis = torch.cat([dots(dual, points.T) / math.e, dual], 1)
        return cls(points, basis, (values * scales).square(), dots(targets.T, dual) * values)

    @classmethod
    def streamed(cls, landmarks: Tensor, chunks: Iterable[tuple[Tensor, Tensor]]) -> Self:
        """From (points, targets), a chunk at a time."""
        values, vectors = torch.linalg.eigh(_curved(dots(landmarks, landmarks)))
        whitening = (vectors * values.clamp(min=FLOOR).rsqrt()).T.contiguous()
        linear = math.e**-0.5
        size = sum(landmarks.shape)
        gram, moments = landmarks.new_zeros(size, size), landmarks.new_zeros(size)
        for points, targets in chunks:
            # Whitened first, since the Gram matrix of raw kernel values is too ill-conditioned for float32.
            columns = torch.cat([points.T * linear, dots(whitening, _curved(dots(points, landmarks)))])
            _add_lower_gram(gram, columns)
            moments = moments + dots(targets.T, columns)
        spectrum, vectors = torch.linalg.eigh(gram, UPLO="L")
        straight, curved = vectors.T.split([landmarks.shape[1], len(landmarks)], 1)
        basis = torch.cat([straight * linear, dots(curved, whitening.T)], 1)
        return cls(landmarks, basis, spectrum.clamp(min=1e-6 * spectrum[-1]), dots(moments, vectors.T))

    def coordinates(self, points: Tensor) -> Tensor:
        result = points.new_empty(len(points), len(self.basis))
        for part, place in zip(points.split(1024), result.split(1024), strict=True):
            place.copy_(dots(design(part, self.landmarks), self.basis))
        return result

    def coefficients(self, penalty: float, targets: slice) -> Tensor:
        """[targets, width + landmarks]: predictions are `dots(design(points, landmarks), coefficients)`."""
        return dots(self.moments[targets] / (self.spectrum + penalty), self.basis.T)

    def explained(self, penalty: float, targets: slice) -> Tensor:
        """[targets, targets]: targets times fitted values, summed over the training examples."""
        return dots(self.moments[targets] / (self.spectrum + penalty), self.moments[targets])

    def left_out(self, coordinates: Tensor, truth: Tensor, penalty: float, targets: slice) -> tuple[Tensor, Tensor]:
        """For training examples: what a fit without each predicts for it, and [examples, 1] one minus its leverage."""
        shrinkage = 1 / (self.spectrum + penalty)
        leverage = coordinates.square() @ shrinkage
        slack = (1 - leverage).clamp(min=penalty / (1 + penalty))[:, None]
        return truth - (truth - dots(coordinates, self.moments[targets] * shrinkage)) / slack, slack


def _add_lower_gram(total: Tensor, columns: Tensor) -> None:
    """Adds columns @ columns.T, but little of what lies above the diagonal: that is nearly half of the work."""
    for start in range(0, len(total), 512):
        end = start + 512
        total[start:end, :end] += dots(columns[start:end], columns[:end])
