"""What a feature kind is: one matrix [k, width] for each image, which a backbone's forward pass provides."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from featcache.errors import FeatcacheError

if TYPE_CHECKING:
    from torch import Tensor

Setting = bool | int | str
"""How a kind was asked for, such as the number of views. It is True for a kind that has nothing to set."""


class Block(NamedTuple):
    """The output of one of a backbone's repeated blocks."""

    states: "Tensor"
    """[n, tokens, width] or [n, rows, columns, width]."""
    prefix: int = 0
    """How many tokens come before the patches. The first of them is the class token."""

    @property
    def width(self) -> int:
        return self.states.shape[-1]


class Activations(NamedTuple):
    """What one forward pass of a backbone gives for n images."""

    vectors: "Tensor"
    """[n, width], the pooled output."""
    last_map: Any
    """[n, channels, rows, columns], the last feature map or the patch tokens; None if no kind asked for it."""
    blocks: Sequence[Block] = ()


@dataclass(frozen=True)
class FeatureKind:
    """A subclass defines `compute`, and an instance of it is entered in `FEATURE_KINDS` under its name."""

    name: str
    """Lower-case letters only, because it starts the file names of the kind's shards."""
    option: str = "--extra {name}"
    """The option of `featcache extract` that asks for these features."""
    plural: str = "{name}"
    """What `featcache inspect` prints after the number of stored items. It may also contain {setting}."""
    pooled: bool = False
    """Whether the features are just the pooled vectors of its `inputs`, so that `compute` is not called."""
    training_only: bool = False
    """Whether only the training rows get these features. The other rows are read as zeros."""
    reads_map: bool = True
    """Whether `compute` reads `Activations.last_map`."""

    def __post_init__(self) -> None:
        if not re.fullmatch("[a-z]+", self.name):
            raise FeatcacheError(f"A feature kind cannot be called {self.name!r}; use only the letters a to z.")

    def compute(self, activations: Activations, setting: Setting) -> "Tensor":
        """[n, k, width]. It runs in the backbone's own pass, and must treat each image by itself."""
        raise FeatcacheError(f"The feature kind {self.name!r} is not registered; import the file that defines it.")

    def inputs(self, setting: Setting) -> Sequence[int | None]:
        """The numbers of the random views that the backbone sees, or None for the image itself.

        The features of several inputs are joined along k.
        """
        return [None]

    def parse(self, given: Any) -> Setting:
        """The setting for what a user passed to `extract`. A false setting does not ask for the kind."""
        return bool(given)
