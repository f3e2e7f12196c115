"""Heads by name: ours, and a user's own in a file."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from featcache.errors import FeatcacheError, unknown
from featcache.heads.classifiers.auto import Auto
from featcache.heads.classifiers.cmltnet import CMLTNet
from featcache.heads.classifiers.cross_modal import CMFL, CMRR, ArchD, ATNet
from featcache.heads.classifiers.plain import MLP, Linear
from featcache.heads.classifiers.zero_shot import ZeroShot
from featcache.heads.digest import digest
from featcache.heads.head import ClosedFormHead, Head, TrainedHead
from featcache.heads.matchers.auto import AutoMatcher
from featcache.heads.matchers.baselines import AlwaysNo, Cosine, ImageOnly, TextOnly
from featcache.heads.matchers.cross_encoder import CrossEncoder
from featcache.heads.matchers.igfe import IGFE
from featcache.tables.table import Task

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
HEADS: dict[Task, dict[str, type[Head]]] = {"single": CLASSIFIERS, "multi": CLASSIFIERS, "pairs": MATCHERS}
DEFAULT_HEADS: dict[Task, tuple[str, ...]] = {
    "single": ("linear", "cmltnet", "auto"),
    "multi": ("linear", "cmltnet", "auto"),
    "pairs": ("cosine", "igfe", "auto", "text-only", "image-only", "always-no"),
}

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
    if isinstance(name, type):
        ours = [key for key, kind in HEADS[task].items() if kind is name]
        entry = Entry(ours[0], name) if ours else Entry(name.__name__, name, False, None)
    elif str(name) in HEADS[task]:
        entry = Entry(str(name), HEADS[task][str(name)])
    elif ".py" in str(name):
        entry = _from_file(str(name))
    else:
        raise unknown("head for pairs" if task == "pairs" else "classification head", str(name), HEADS[task])
    if not issubclass(entry.kind, TrainedHead | ClosedFormHead):
        raise FeatcacheError(f"{entry.name} is not a head; derive it from TrainedHead or ClosedFormHead.")
    if task not in entry.kind.tasks:
        raise FeatcacheError(f"The head {entry.name} does not do the task {task!r}; add it to the class's `tasks`.")
    return entry


def _from_file(name: str) -> Entry:
    file, _, wanted = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    path = Path(file)
    if not path.is_file():
        raise FeatcacheError(f"There is no file {file or name} to take a head from; check the path.")
    code = path.read_bytes()  # run what is hashed: an import could pick up stale bytecode
    module = ModuleType(f"featcache_head_{digest(code)}")
    module.__dict__["__file__"] = str(path.absolute())
    sys.modules[module.__name__] = module
    with _importing_from(path.absolute().parent):
        exec(compile(code, str(path), "exec"), module.__dict__)
    heads = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Head) and value.__module__ == module.__name__
    }
    if wanted and wanted not in heads:
        raise unknown(f"head in {path} called", wanted, heads)
    if not wanted and len(heads) != 1:
        raise FeatcacheError(f"{path} defines {len(heads)} heads; define one, or name it as {path}:CLASS.")
    wanted = wanted or next(iter(heads))
    files = {*_uninstalled_modules().values(), *path.absolute().parent.glob("*.py")}  # a method may import one later
    source = digest(code, [other.read_bytes() for other in sorted(files) if other.is_file()])
    return Entry(wanted, heads[wanted], False, source, digest(code.splitlines()))


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let a head import the modules beside it, as they are now: a notebook may hold them from before an edit."""
    packages = {name.split(".")[0] for name in _uninstalled_modules()} - {"__main__"}
    beside = {name for name in packages if (folder / f"{name}.py").is_file() or any((folder / name).glob("*.py"))}
    for name in [name for name in sys.modules if name.split(".")[0] in beside]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _uninstalled_modules() -> dict[str, Path]:
    """The files of the loaded modules that belong neither to Python nor to an installed library."""
    installed = tuple(sysconfig.get_paths()[part] for part in ("stdlib", "purelib", "platlib", "scripts"))
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
    return {
        name: Path(file)
        for name, file in files.items()
        if name.split(".")[0] != "featcache" and isinstance(file, str) and not file.startswith(installed)
    }
