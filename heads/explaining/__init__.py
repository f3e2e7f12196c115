"""Why a head answered as it did for one image: the CMLTNet paper's Figure 5, and its like for any head."""

from .explaining import explain
from .explanation import Explanation, Explanations

__all__ = ["Explanation", "Explanations", "explain"]
