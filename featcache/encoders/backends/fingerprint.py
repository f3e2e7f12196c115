"""All that decides what some live Python objects compute: their data, their code, and whatever that code refers to.

Code counts in one of three ways. The frameworks count by name, as they do for every other encoder. Any other
installed package counts by its source files. The user's own code counts by the bytecode that is loaded, since its
file may have been edited since, or may not exist. No address, line number or path of a source file takes part.
"""

import copyreg
import dis
import inspect
import io
import logging
import random
import sys
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping
from functools import cache, cached_property
from importlib.util import resolve_name
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, fx, nn

from featcache.accel.module_internals import forward_hooks
from featcache.encoders.weight_files import identify

Place = tuple[str, ...]  # the way from a root to a value
Description = dict[Place, str]
Parts = list[tuple[str, Any]]

FRAMEWORKS = {"torch", "torchvision", "numpy", "PIL", "timm", "transformers", "open_clip"}
PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range)
# These hold nothing that decides a feature. A generator could, but random backbones are refused.
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
LOCKS = (type(threading.Lock()), type(threading.RLock()))
INERT = (*GENERATORS, *LOCKS, logging.Logger, io.TextIOBase, torch.device, torch.utils.hooks.RemovableHandle)
CLASS_NOTES = {"__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__slotnames__", "_abc_impl"}
CLASS_NOTES |= {"__firstlineno__", "__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__"}


class Opaque(Exception):
    """An object does not show its state. The message says which, and where it is."""


def describe(**roots: Any) -> Description:
    """A short text for each value that can be reached from `roots`."""
    description: Description = {}
    seen: dict[int, tuple[Place, Any]] = {}  # holds on to each object, so that its id is not used again
    pending: list[tuple[Place, Any]] = [((name,), value) for name, value in roots.items()]
    while pending:
        place, value = pending.pop()
        if id(value) in seen:
            description[place] = f"as {seen[id(value)][0]}"
            continue
        try:
            description[place], parts = _open(value)
        except Exception as error:
            where = ".".join(step for step in place if not step.startswith(("_", "<")))
            raise Opaque(f"a {type(value).__name__} (at {where})") from error
        if parts and type(value) not in (tuple, frozenset, CodeType):  # whether equal constants are shared is chance
            seen[id(value)] = place, value
        pending += [((*place, step), part) for step, part in parts]
    return description


def changes(before: Description, after: Description) -> set[Place]:
    return {place for place in before.keys() | after.keys() if before.get(place) != after.get(place)}


def digest(description: Description, ignored: Collection[Place] = ()) -> str:
    """A hash of `description`, without whatever is at or below the `ignored` places."""
    kept = (item for item in description.items() if not any(item[0][: n + 1] in ignored for n in range(len(item[0]))))
    return xxhash.xxh3_128_hexdigest(repr(sorted(kept)).encode())


def _open(value: Any) -> tuple[str, Parts]:
    """What `value` is by itself, and the values that it leads to."""
    kind = type(value)
    if kind in PLAIN:
        return repr(value), []
    if isinstance(value, INERT):
        return "inert", []
    if isinstance(value, Tensor):
        return _open_tensor(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape} {xxhash.xxh3_128_hexdigest(value.tobytes())}", []
    if kind in (list, tuple):
        return f"{kind.__name__} of {len(value)}", [(str(at), item) for at, item in enumerate(value)]
    if kind in (set, frozenset):
        return f"set of {sorted(digest(describe(item=item)) for item in value)}", []
    if isinstance(value, Mapping) and kind.__module__ in ("builtins", "collections"):
        steps = [repr(key) if type(key) in PLAIN else digest(describe(key=key)) for key in value]
        return f"mapping of {steps}", list(zip(steps, value.values(), strict=True))
    if isinstance(value, nn.Module):
        return "module", _parts_of_module(value)
    if isinstance(value, type):
        return _open_class(value)
    if isinstance(value, ModuleType):
        if library := _library(value.__name__):
            return library, []
        return "python module", [(name, part) for name, part in sorted(vars(value).items()) if name[:2] != "__"]
    return _open_code(value) or _open_instance(value)


def _open_tensor(tensor: Tensor) -> tuple[str, Parts]:
    values = tensor.detach().cpu()
    values = values.dequantize() if values.is_quantized else values.to_dense()
    content = values.contiguous().reshape(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype}{list(tensor.shape)} {xxhash.xxh3_128_hexdigest(content.data)}", []


def _parts_of_module(module: nn.Module) -> Parts:
    state = dict(sorted(vars(module).items()))
    if isinstance(module, fx.GraphModule):  # its graph has been turned into its `forward`
        state = {name: state[name] for name in state if name in vars(nn.Module())} | {"forward": type(module).forward}
    parts: Parts = [("<class>", fx.GraphModule if isinstance(module, fx.GraphModule) else type(module))]
    for name, part in state.items():
        if (hooks := forward_hooks(name, part)) is None:
            parts.append((name, part))
        elif hooks:  # without their keys, which are numbered through the whole process
            parts.append((name, hooks))
    return parts


def _open_class(kind: type) -> tuple[str, Parts]:
    if library := _library(kind.__module__):
        functions = (item for base in kind.__mro__ for item in vars(base).items() if type(item[1]) is FunctionType)
        return f"{library} {kind.__qualname__}", [item for item in functions if _is_patch(item[1])]
    # All that a module's constructor did shows in the module.
    skipped = CLASS_NOTES | ({"__init__"} if issubclass(kind, nn.Module) else set())
    members = [(name, member) for name, member in sorted(vars(kind).items()) if name not in skipped]
    return "class", [("<bases>", kind.__bases__), *members]


def _is_patch(method: FunctionType) -> bool:
    """Whether a method of a library's class is the user's own code."""
    home = method.__globals__.get("__name__", "")
    return method.__code__.co_filename != "<string>" and not home.startswith("namedtuple_") and not _library(home)


def _open_code(value: Any) -> tuple[str, Parts] | None:
    """Describe an object that is code, or that only points to another object. Any other object gives None."""
    match value:
        case FunctionType():
            return _open_function(value)
        case CodeType():
            names = value.co_names, value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
            return f"{value.co_code.hex()} {value.co_exceptiontable.hex()} {names}", [("<constants>", value.co_consts)]
        case MethodType():
            return "method", [("<function>", value.__func__), ("<self>", value.__self__)]
        case BuiltinFunctionType():
            return f"builtin {value.__module__} {value.__name__}", [("<self>", value.__self__)]
        case staticmethod() | classmethod():
            return type(value).__name__, [("<function>", value.__func__)]
        case property():
            return "property", [("<function>", value.fget)]
        case cached_property():
            return "property", [("<function>", value.func)]
        case weakref.ref():
            return "reference", [("<target>", value())]
    if inspect.isdatadescriptor(value) and _library(type(value).__module__) == "python":
        return "slot", []
    return None


def _open_function(function: FunctionType) -> tuple[str, Parts]:
    code, scope = function.__code__, function.__globals__
    parts: Parts = []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != type(cell)():  # not empty
            parts.append((name, cell.cell_contents))
    # A decorator can copy a function's `__module__`, but not its globals.
    if library := _library(scope.get("__name__", "")):
        return f"{library} {code.co_qualname}", parts
    instructions = list(_instructions(code))
    reached = {step.argval: scope[step.argval] for step in instructions if _loads_global(step) and step.argval in scope}
    for step in instructions:
        if step.opname == "IMPORT_NAME":
            nearby = [resolve_name(f".{step.argval}", scope["__package__"])] if scope.get("__package__") else []
            reached |= {f"<{name}>": sys.modules[name] for name in (step.argval, *nearby) if _is_own_module(name)}
    used = sorted({step.argval for step in instructions if step.opcode in dis.hasname})
    for name, value in sorted(reached.items()):
        parts += _used_parts(name, value, used, ())
    defaults = function.__defaults__, function.__kwdefaults__, vars(function)
    return "function", [("<code>", code), ("<defaults>", defaults), *parts]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()


def _loads_global(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval != "__name__"


def _used_parts(name: str, value: Any, used: list[str], within: tuple[ModuleType, ...]) -> Parts:
    """The values that a global name leads to.

    For a user's own Python module, these are only the attributes that the code mentions.
    """
    if not isinstance(value, ModuleType) or _library(value.__name__):
        return [(name, value)]
    inside = [] if value in within else [attribute for attribute in used if attribute in vars(value)]
    return [
        part for each in inside for part in _used_parts(f"{name}.{each}", vars(value)[each], used, (*within, value))
    ]


def _open_instance(value: Any) -> tuple[str, Parts]:
    """Describe any other object through the pieces that it would give to `pickle`."""
    kind = type(value)
    if hasattr(value, "cache_info") and hasattr(value, "__wrapped__"):  # functools.cache
        return "cached", [("<function>", value.__wrapped__)]
    if kind.__module__ == type(torch.ops).__module__:
        return f"operator {value}", []
    reduced = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced, [("<class>", kind)]
    pieces = (*reduced[:3], *(list(items or ()) for items in reduced[3:5]))
    return "object", [("<class>", kind), *((f"<{at}>", piece) for at, piece in enumerate(pieces))]


def _is_own_module(name: str) -> bool:
    return name in sys.modules and _library(name) not in ("python", "featcache", *FRAMEWORKS)


def _library(module: str) -> str | None:
    """What stands for the library that a Python module belongs to, or None if the module is the user's own."""
    top = module.partition(".")[0]
    home = sys.modules.get(top)
    file = getattr(home, "__file__", None) or getattr(sys.modules.get(module), "__file__", None) or ""
    installed = bool({"site-packages", "dist-packages"} & set(Path(file).parts)) and top != "__main__"
    if top == "featcache" or (top in FRAMEWORKS and installed):
        return top
    if installed or top in FRAMEWORKS:  # a checkout of a framework may be edited
        return f"{module} {_sources(*getattr(home, '__path__', [file]))}"
    if top in sys.stdlib_module_names and (not file or file.startswith(sys.base_prefix)):
        return "python"
    return None


@cache  # a package that is imported does not change with its files
def _sources(*places: str) -> str:
    files = [file for place in map(Path, places) for file in ([place] if place.is_file() else place.rglob("*.py"))]
    return identify(sorted(files), {})[0]
