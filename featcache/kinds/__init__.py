"""The kinds of feature that a cache can hold for an image, by name. Importing them does not import torch."""

from collections.abc import Iterable, Mapping
from typing import Any

from featcache.errors import FeatcacheError
from featcache.kinds.built_in import GRID, VECTORS, VIEWS
from featcache.kinds.feature_kind import Activations, FeatureKind, Setting
from featcache.kinds.middle_layers import LAYERS

__all__ = ["FEATURE_KINDS", "Activations", "FeatureKind", "Setting", "compute_extras", "feature_kind", "reads_map"]

FEATURE_KINDS: dict[str, FeatureKind] = {kind.name: kind for kind in (VECTORS, LAYERS, GRID, VIEWS)}


def feature_kind(name: str) -> FeatureKind:
    """The registered kind. Features of an unregistered kind can still be read from a cache, but not computed."""
    return FEATURE_KINDS.get(name) or FeatureKind(name)


def reads_map(kinds: Iterable[str]) -> bool:
    return any(feature_kind(kind).reads_map for kind in kinds)


def compute_extras(extras: Mapping[str, Setting], activations: Activations) -> dict[str, Any]:
    """The float32 tensors [n, k, width] of these kinds. Extraction, fine-tuning and explanations all use this."""
    computed = {name: feature_kind(name).compute(activations, setting).float() for name, setting in extras.items()}
    for name in (name for name, values in computed.items() if values.ndim != 3):
        raise FeatcacheError(f"The feature kind {name!r} gives {computed[name].ndim} axes; return [images, k, width].")
    return computed
