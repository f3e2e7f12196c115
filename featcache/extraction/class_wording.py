"""How text encoders read a cache's classes: under which names, and inside which prompts. A cache remembers both."""

from collections.abc import Sequence
from typing import Any

from featcache.data.tables.cells import first_few
from featcache.data.tables.name_lists import count_names
from featcache.data.tables.table import Table
from featcache.errors import FeatcacheError
from featcache.extraction.class_table import read_class_names
from featcache.progress import Progress
from featcache.store.index import Manifest


def asked_prompts(given: str | Sequence[str] | None) -> tuple[str, ...] | None:
    """None leaves the cache's prompts as they are, and an empty tuple stands for the built-in ones."""
    if given is None:
        return None
    prompts = (given,) if isinstance(given, str) else tuple(given)
    for prompt in prompts if prompts != ("default",) else ():
        if not isinstance(prompt, str) or "{}" not in prompt:
            raise FeatcacheError(
                f'The prompt {prompt!r} has no place for the class; put {{}} there, as in "a photo of a {{}}."'
            )
    return () if prompts == ("default",) else prompts


def asked_names(given: Any, table: Table, encoding: str | None, progress: Progress) -> dict[str, str] | None:
    """The text for each code. None leaves the cache's names as they are."""
    if given is None:
        return None
    if isinstance(given, str | dict) and given in ("none", {}):
        return {}
    if table.task.paired or not (classes := _classes(table)):
        raise FeatcacheError("This table has no classes to name; drop --class-names.")
    return read_class_names(given, dict.fromkeys(classes), encoding, progress)


def tell_of_wording(manifest: Manifest, table: Table, prompts_asked: bool, progress: Progress) -> None:
    """Say which names and prompts are in use, since they may have been given long ago."""
    names, classes = manifest.class_names, [] if table.task.paired else _classes(table)
    if named := [code for code in classes if code in names]:
        example = f"{named[0]!r} as {names[named[0]][:60]!r}"
        progress.note(f"Reading {len(named):,} of {len(classes):,} classes under given names, such as {example}.")
    if names and (nameless := [code for code in classes if code not in names]):
        progress.warn(
            f"The class names lack {first_few(nameless, 3)}, so text encoders read these codes as they are; "
            "add them to the table of --class-names."
        )
    if named and not manifest.text_encoders:
        progress.warn("No text encoder reads the class names; extract with a backbone such as clip-b32.")
    if classes and manifest.prompts:
        progress.note(f"Text towers read each class inside {first_few(list(map(repr, manifest.prompts)), 3)}.")
    elif prompts_asked:
        progress.warn("The prompts are not used or kept, as they need classes and a backbone with a text tower.")


def _classes(table: Table) -> list[str]:
    return count_names(table.frame["label"]).index.tolist()
