"""A user's own head or loss, from a Python file."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Generic, NamedTuple, TypeVar

from featcache.errors import FeatcacheError, unknown

from .config import Config
from .digest import digest

T = TypeVar("T")


class Entry(NamedTuple, Generic[T]):
    """A head or a loss that was found by name: featcache's own, or a user's."""

    name: str
    kind: type[T]
    source: str | None = ""
    """A digest of all the user's code. If it cannot be known it is None, and the head's stages are never reused."""
    file: str | None = None
    """A digest of the class's own file alone, if it came from one."""

    @property
    def ours(self) -> bool:
        return self.source == ""


def class_in_file(name: str, base: type[T], noun: str) -> Entry[T]:
    """The subclass of `base` in `FILE.py`, or the one that `FILE.py:CLASS` names."""
    file, _, wanted = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    path = Path(file)
    if not path.is_file():
        raise FeatcacheError(f"There is no file {file or name} to take a {noun} from; check the path.")
    code = path.read_bytes()  # run what is hashed: an import could pick up stale bytecode
    module = ModuleType(f"featcache_head_{digest(code)}")
    module.__dict__["__file__"] = str(path.absolute())
    sys.modules[module.__name__] = module
    with _importing_from(path.absolute().parent):
        exec(compile(code, str(path), "exec"), module.__dict__)
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value.__module__ == module.__name__
    }
    if wanted and wanted not in classes:
        raise unknown(f"{noun} in {path} called", wanted, classes)
    if not wanted and len(classes) != 1:
        raise FeatcacheError(
            f"{path} defines {len(classes)} subclasses of {base.__name__}; define one, or name it as {path}:CLASS."
        )
    wanted = wanted or next(iter(classes))
    if not issubclass(getattr(classes[wanted], "Config", Config), Config):
        raise FeatcacheError(f"The Config of {wanted} in {path} must be a subclass of featcache.heads.Config.")
    files = {*_uninstalled_modules().values(), *path.absolute().parent.glob("*.py")}  # a method may import one later
    source = digest(code, [other.read_bytes() for other in sorted(files) if other.is_file()])
    return Entry(wanted, classes[wanted], source, digest(code.splitlines()))


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let a file import the modules beside it, as they are now: a notebook may hold them from before an edit."""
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
    python = tuple(sysconfig.get_paths()[part] for part in ("stdlib", "scripts"))
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
    return {
        name: Path(file)
        for name, file in files.items()
        if name.split(".")[0] != "featcache" and isinstance(file, str) and not file.startswith(python)
        if "site-packages" not in file and "dist-packages" not in file
    }
