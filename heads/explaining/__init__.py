"""Why a head answered as it did for one image: Grad-CAM maps, and whatever the head's own hooks add."""

from .explaining import explain
from .explanation import Explanation, Explanations

__all__ = ["Explanation", "Explanations", "explain"]
