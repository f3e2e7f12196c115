"""Heads by name: ours, and a user's own in a file."""

from pathlib import Path

from featcache.errors import FeatcacheError, unknown
from featcache.tasks import Task

from .base import ClosedFormHead, Head, TrainedHead
from .models.classifiers.auto import Auto
from .models.classifiers.class_cosine import ClassCosine
from .models.classifiers.cmltnet import CMLTNet
from .models.classifiers.cross_modal import CMFL, CMRR, ArchD, ATNet
from .models.classifiers.linear import MLP, Linear
from .models.classifiers.zero_shot import ZeroShot
from .models.matchers.auto_matcher import AutoMatcher
from .models.matchers.baselines import AlwaysNo, Cosine, ImageOnly, TextOnly
from .models.matchers.cross_encoder import CrossEncoder
from .models.matchers.detector_matcher import DetectorMatcher
from .models.matchers.igfe import IGFE
from .models.matchers.igfe_retriever import IGFERetriever
from .models.matchers.retrievers import AutoRetriever, CosineRetriever
from .user_files import Entry, class_in_file

CLASSIFIERS: dict[str, type[Head]] = {
    "linear": Linear,
    "mlp": MLP,
    "class-cosine": ClassCosine,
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
    "detector": DetectorMatcher,
    "text-only": TextOnly,
    "image-only": ImageOnly,
    "always-no": AlwaysNo,
}
RETRIEVERS: dict[str, type[Head]] = {"cosine": CosineRetriever, "auto": AutoRetriever, "igfe": IGFERetriever}
HEADS: dict[str, dict[str, type[Head]]] = {
    "single": CLASSIFIERS,
    "multi": CLASSIFIERS,
    "pairs": MATCHERS,
    "retrieval": RETRIEVERS,
}
"""The heads that each `family` of tasks has."""

HeadName = str | Path | type[Head]
"""One of our names, `FILE.py`, `FILE.py:CLASS`, or a class."""


def find_head(name: HeadName, task: Task) -> Entry[Head]:
    heads = HEADS[task.family]
    if isinstance(name, type):
        ours = [key for key, kind in heads.items() if kind is name]
        entry = Entry(ours[0], name) if ours else Entry(name.__name__, name, None)
    elif str(name) in heads:
        entry = Entry(str(name), heads[str(name)])
    elif ".py" in str(name):
        entry = class_in_file(str(name), Head, "head")
    else:
        raise unknown(f"head for {task.long_name} called" if task.paired else "classification head", str(name), heads)
    if not issubclass(entry.kind, TrainedHead | ClosedFormHead):
        raise FeatcacheError(f"{entry.name} is not a head; derive it from TrainedHead or ClosedFormHead.")
    if not {task, task.family} & set(entry.kind.tasks):
        raise FeatcacheError(f"The head {entry.name} does not do the task {task!r}; add it to the class's `tasks`.")
    return entry
