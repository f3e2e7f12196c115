"""Kernel ridge regression on unit vectors, with leave-one-group-out predictions from one factorisation.

The kernel is exp(cos - 1), taken as a linear part cos/e and a curved part (exp(cos) - cos)/e. Every fitted function
is linear in `design`: the vector itself, and the curved part at some landmarks. With all examples as landmarks that
is exact. With fewer (Nyström's method) only the curved part is approximated, and the cost is linear in examples.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from featcache.accel.matmul import dots

from ....group_blocks import inverse, mix_within, products_within

FLOOR = 2e-3
"""Eigenvalues of a kernel matrix below this are float32's rounding."""


def design(points: Tensor, landmarks: Tensor) -> Tensor:
    """[points, width + landmarks]"""
    return torch.cat([points, _curved(dots(points, landmarks))], 1)


def _curved(cosines: Tensor) -> Tensor:
    return (cosines.exp() - cosines).div_(math.e)


@dataclass(frozen=True)
class LeftOut:
    """The targets of whole groups of training examples, and what a fit without its group predicts for each example."""

    targets: Mapping[str, Tensor]
    predicted: Mapping[str, Tensor]
    inflation: Tensor
    """[groups, size, size] `Ridge.inflation` at the discriminant's penalty."""

    @property
    def labels(self) -> Tensor:
        return self.targets["labels"]

    @property
    def size(self) -> int:
        return self.inflation.shape[1]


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
    def streamed(cls, landmarks: Tensor, chunks: Iterable[tuple[Tensor, Tensor]], outputs: int) -> Self:
        """Fit by Nyström's method, from chunks of (points, targets [examples, outputs])."""
        values, vectors = torch.linalg.eigh(_curved(dots(landmarks, landmarks)))
        whitening = (vectors * values.clamp(min=FLOOR).rsqrt()).T.contiguous()
        linear = math.e**-0.5
        size = sum(landmarks.shape)
        gram, moments = landmarks.new_zeros(size, size), landmarks.new_zeros(outputs, size)
        for points, targets in chunks:
            # Whitened first, since the Gram matrix of raw kernel values is too ill-conditioned for float32.
            columns = torch.cat([points.T * linear, dots(whitening, _curved(dots(points, landmarks)))])
            _add_lower_gram(gram, columns)
            add_products(moments, targets, columns)
        spectrum, vectors = _diagonalise(gram)
        straight, curved = vectors.T.split([landmarks.shape[1], len(landmarks)], 1)
        basis = torch.cat([straight * linear, dots(curved, whitening.T)], 1)
        return cls(landmarks, basis, spectrum, dots(moments, vectors.T))

    def coordinates(self, points: Tensor) -> Tensor:
        result = points.new_empty(len(points), len(self.basis))
        for part, place in zip(points.split(1024), result.split(1024), strict=True):
            place.copy_(dots(design(part, self.landmarks), self.basis))
        return result

    def coefficients(self, penalty: float, targets: slice) -> Tensor:
        """[targets, width + landmarks]: predictions are `dots(design(points, landmarks), coefficients)`."""
        return dots(self.moments[targets] / (self.spectrum + penalty), self.basis.T)

    def explained(self, penalty: float, targets: slice) -> Tensor:
        """[targets, coordinates] A, such that A Aᵀ is targets times fitted values, summed over the examples."""
        return self.moments[targets] * (self.spectrum + penalty).rsqrt()

    def inflation(self, coordinates: Tensor, size: int, penalty: float) -> Tensor:
        """[groups, size, size] (I - H)⁻¹, where H is a group's block of the hat matrix.

        `coordinates` are those of whole groups of training examples, one group after another. This turns a group's
        residuals into its errors under a fit that never saw it.
        """
        hat = products_within(coordinates / (self.spectrum + penalty), coordinates, size)
        return inverse(torch.eye(size, device=hat.device) - hat, penalty / (1 + penalty))

    def fitted(self, coordinates: Tensor, penalty: float, targets: slice) -> Tensor:
        return dots(coordinates / (self.spectrum + penalty), self.moments[targets])

    def left_out(self, coordinates: Tensor, truth: Tensor, inflation: Tensor, penalty: float, targets: slice) -> Tensor:
        """For whole groups of training examples: what a fit without its group predicts for each."""
        return truth - mix_within(inflation, truth - self.fitted(coordinates, penalty, targets))

    def without(self, chunks: Iterable[tuple[Tensor, Tensor]]) -> Self:
        """The fit without these training (points, targets). For a large group, that is cheaper than `inflation`."""
        gram, moments = self.spectrum.diag().neg(), self.moments.neg()
        for points, targets in chunks:
            columns = self.coordinates(points).T.contiguous()
            _add_lower_gram(gram, columns)
            add_products(moments, targets, columns)
        spectrum, vectors = _diagonalise(gram.neg_())
        return type(self)(self.landmarks, dots(vectors.T, self.basis.T), spectrum, dots(moments.neg_(), vectors.T))


def add_products(total: Tensor, targets: Tensor, columns: Tensor) -> None:
    """Adds targets.T @ columns.T. With thousands of classes, most targets are all zeros in a chunk, and are skipped."""
    used = targets.any(0)
    if used.all():
        total += dots(targets.T, columns)
    else:
        total[used] += dots(targets.T[used], columns)


def _diagonalise(lower_gram: Tensor) -> tuple[Tensor, Tensor]:
    spectrum, vectors = torch.linalg.eigh(lower_gram, UPLO="L")
    return spectrum.clamp(min=1e-6 * spectrum[-1].abs()), vectors


def _add_lower_gram(total: Tensor, columns: Tensor) -> None:
    """Add columns @ columns.T to `total`, but skip most of the upper triangle, which saves nearly half of the work."""
    for start in range(0, len(total), 512):
        end = start + 512
        total[start:end, :end] += dots(columns[start:end], columns[:end])
