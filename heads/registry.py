"""Heads by name: ours, and a user's own in a file."""

from dataclasses import dataclass
from pathlib import Path

from featcache.errors import FeatcacheError, unknown
from featcache.tasks import Task

from .base import ClosedFormHead, Head, TrainedHead
from .models.classifiers.auto import Auto
from .models.classifiers.cmltnet import CMLTNet
from .models.classifiers.cross_modal import CMFL, CMRR, ArchD, ATNet
from .models.classifiers.linear import MLP, Linear
from .models.classifiers.zero_shot import ZeroShot
from .models.matchers.auto_matcher import AutoMatcher
from .models.matchers.baselines import AlwaysNo, Cosine, ImageOnly, TextOnly
from .models.matchers.cross_encoder import CrossEncoder
from .models.matchers.igfe import IGFE
from .user_files import class_in_file

CLASSIFIERS: dict[str, type[Head]] = {
    "linear": Linear,
    "mlp": MLP,
    "cmltnet": CMLTNet,
    "auto": Auto,
    "zero-shot": ZeroShot,
    "arch-d": ArchD,
    "atnet": ATNet,
    "cmfl": CMFL,
    "cmrr": CMRR,
}
MATCHERS: dict[str, type[Head]] = {
    "cosine": Cosine,
    "igfe": IGFE,
    "auto": AutoMatcher,
    "cross-encoder": CrossEncoder,
    "text-only": TextOnly,
    "image-only": ImageOnly,
    "always-no": AlwaysNo,
}
HEADS: dict[str, dict[str, type[Head]]] = {"single": CLASSIFIERS, "multi": CLASSIFIERS, "pairs": MATCHERS}
"""By the `family` of a task."""

HeadName = str | Path | type[Head]
"""One of our names, `FILE.py`, `FILE.py:CLASS`, or a class."""


@dataclass(frozen=True)
class Entry:
    name: str
    kind: type[Head]
    ours: bool = True
    source: str | None = ""
    """A digest of a user's code. None if it cannot be known, and then its stages are never reused."""
    file: str | None = None
    """A digest of the head's own file alone, if it came from one."""


def find_head(name: HeadName, task: Task) -> Entry:
    heads = HEADS[task.family]
    if isinstance(name, type):
        ours = [key for key, kind in heads.items() if kind is name]
        entry = Entry(ours[0], name) if ours else Entry(name.__name__, name, False, None)
    elif str(name) in heads:
        entry = Entry(str(name), heads[str(name)])
    elif ".py" in str(name):
        title, kind, source, file = class_in_file(str(name), Head, "head")
        entry = Entry(title, kind, False, source, file)
    else:
        raise unknown("head for pairs" if task.paired else "classification head", str(name), heads)
    if not issubclass(entry.kind, TrainedHead | ClosedFormHead):
        raise FeatcacheError(f"{entry.name} is not a head; derive it from TrainedHead or ClosedFormHead.")
    if not {task, task.family} & set(entry.kind.tasks):
        raise FeatcacheError(f"The head {entry.name} does not do the task {task!r}; add it to the class's `tasks`.")
    return entry
