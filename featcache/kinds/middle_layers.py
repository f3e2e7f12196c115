"""Summaries of a backbone's middle layers: which of them a cache keeps, and how they are computed.

A summary is a block's class token, such as `class9`, the mean of its patches or cells, such as `mean7`, or the maximum
of a convolutional block's cells, such as `max7`. An image's summaries are stored end to end. Their setting names them
with their widths, as in "mean7:768,class9:768".
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from featcache.errors import FeatcacheError
from featcache.kinds.feature_kind import Activations, Block, FeatureKind, Setting

if TYPE_CHECKING:
    from torch import Tensor

MOST_VALUES = 7_900
"""What an image's summaries may come to by default: under 16 KB in float16, and ten summaries of a ViT-B."""
MOST_BYTES = 4 * 10**9
"""What one backbone's summaries may come to by default, for all images."""
MOST_SUMMARIES = 10
PREFERRED = "mean9 class12 mean7 mean11 class7 mean10 mean5 class10 class4 mean3 mean8 mean6 mean2 mean1"
"""The summaries of a net of twelve blocks, the most useful first. Other nets take the blocks at the same depths.

A block without a class token gives its maximum in that place if it is convolutional, and otherwise its mean.
"""


class Summary(NamedTuple):
    block: int
    """Counted from 1."""
    pooling: str
    """One of "class", "mean" and "max"."""
    width: int

    @property
    def name(self) -> str:
        return f"{self.pooling}{self.block}"


class Layers(FeatureKind):
    """[1, total width]: the summaries that the setting names."""

    def compute(self, activations: Activations, setting: Setting) -> "Tensor":
        import torch

        parts = [_summarised(activations.blocks[block - 1], pooling) for block, pooling, _ in summaries(setting)]
        return torch.cat(parts, 1)[:, None]

    def parse(self, given: Any) -> Setting:
        raise FeatcacheError("The middle layers have an option of their own; use --layers.")


LAYERS = Layers("layers", "--layers auto", "sets of middle layers", reads_map=False)


def _summarised(block: Block, pooling: str) -> "Tensor":
    """[n, width]"""
    import torch

    if pooling == "class":
        return torch.nn.functional.layer_norm(block.states[:, 0].float(), (block.width,))
    return cells_of(block).amax(1).float() if pooling == "max" else cells_of(block).mean(1, dtype=torch.float32)


def cells_of(block: Block) -> "Tensor":
    """[n, cells, width], row by row. Patches are layer-normed, or a few of very large norm would make up the mean."""
    import torch

    if block.states.ndim == 4:
        return block.states.flatten(1, 2)
    return torch.nn.functional.layer_norm(block.states, (block.width,))[:, block.prefix :]


def summaries(setting: Setting) -> list[Summary]:
    return [
        Summary(int(n), kind, int(width)) for kind, n, width in re.findall(r"(class|mean|max)(\d+):(\d+)", str(setting))
    ]


def as_setting(chosen: Iterable[Summary]) -> str:
    return ",".join(f"{summary.name}:{summary.width}" for summary in sorted(chosen))


def offered(blocks: Sequence[Block]) -> list[Summary]:
    """Every summary that a backbone with these blocks can give."""
    return [
        Summary(number, pooling, block.width) for number, block in enumerate(blocks, 1) for pooling in _poolings(block)
    ]


def _poolings(block: Block) -> tuple[str, ...]:
    return ("max", "mean") if block.states.ndim == 4 else ("class", "mean") if block.prefix else ("mean",)


def preferred(blocks: Sequence[Block], values: int = MOST_VALUES) -> list[Summary]:
    """The most useful summaries whose widths come to at most `values`."""
    chosen: list[Summary] = []
    for pooling, twelfths in re.findall(r"(class|mean|max)(\d+)", PREFERRED) if blocks else ():
        number = math.ceil(int(twelfths) * len(blocks) / 12)
        block = blocks[number - 1]
        summary = Summary(number, _poolings(block)[0] if pooling == "class" else pooling, block.width)
        if summary not in chosen and summary.width <= values - sum(s.width for s in chosen):
            chosen.append(summary)
    return chosen[:MOST_SUMMARIES]


def parse_layers(given: Any) -> str:
    """A user's choice as "auto", "none", "all", or blocks and summaries joined by "+", as in "7+class9"."""
    text = "+".join(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else str(given)
    if text in ("auto", "none", "all"):
        return text
    names = [name.strip().partition(":")[0] for name in re.split("[,+]", text)]
    if not all(re.fullmatch(r"(class|mean|max)?[1-9]\d*", name) for name in names):
        raise FeatcacheError(
            f"Cannot use the layers {text!r}; give auto, none, all, or blocks from 1 on, as in 7+9 or mean7+class9."
        )
    return "+".join(names)


def named(choice: str, among: Sequence[Summary]) -> list[Summary]:
    """Those of the summaries that a result of `parse_layers` names. "auto" and "all" name every one."""
    names = choice.split("+")
    return [s for s in among if choice in ("auto", "all") or s.name in names or str(s.block) in names]


def refuse_absent(choice: str, among: Sequence[Summary], holder: str) -> None:
    for name in choice.split("+"):
        if not named(name, among):
            has = ", ".join(dict.fromkeys(summary.name for summary in among))
            raise FeatcacheError(f"There is no layer {name} in {holder}; choose from {has}.")
