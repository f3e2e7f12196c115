"""Arguments and options that several commands have."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperGroup

from featcache.errors import FeatcacheError

CachePath = Annotated[Path, Argument(metavar="CACHE", help="A cache's folder.")]
Columns = Annotated[list[str] | None, Option(metavar="NAME=YOURS", help="Use your column, as in image=file.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="A text table's encoding [default: detected].")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
Device = Annotated[str, Option(metavar="auto|cpu|mps|cuda[:N]")]
VariantOption = Annotated[
    str | None, Option(metavar="NAME", help="[default: auto, unless another is clearly better on validation]")
]
OwnHead = Annotated[str | None, Option(metavar="FILE.py", help="The code of the variant's head, if it is your own.")]
Download = Annotated[bool, Option("--download", help="Fetch the run's encoders, if this machine lacks them.")]
NoFinal = Annotated[bool, Option("--no-final", help="Use the head that was scored, not its final fit.")]
Root = Annotated[Path | None, Option(metavar="DIR", help="Where the images are [default: by the table].")]
Recipe = Annotated[str | None, Option(metavar="default|paper", help="paper uses the settings of each head's paper.")]
NewRun = Annotated[Path | None, Option(metavar="RUN", help="The new run's folder [default: one under runs/].")]
EditedTable = Annotated[Path | None, Option(metavar="FILE", help="Edited labels, words or splits, or a subset.")]


class OnceEach(TyperGroup):
    """Refuses an option that takes one value and is given twice. Left alone, the parser would keep only the last."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[Any, Any, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        lenient = type(ctx)(command, parent=ctx, resilient_parsing=True)  # other mistakes get their usual messages
        given: list[Any] = command.make_parser(lenient).parse_args(list(rest))[2] if command else []
        for option, times in Counter(given).items():
            if times > 1 and not option.multiple and not option.is_flag:
                raise FeatcacheError(f"{option.opts[0]} is given {times} times, but takes one value; give it once.")
        return name, command, rest


def assignments(option: str, values: list[str] | None) -> dict[str, str]:
    """The NAME=VALUE arguments of a repeated option."""
    pairs: dict[str, str] = {}
    for argument in values or ():
        name, _, value = argument.partition("=")
        if not name or not value or name in pairs:
            raise FeatcacheError(f"Cannot use {option} {argument!r}; write NAME=VALUE, once for each name.")
        pairs[name] = value
    return pairs


def file_size(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)
