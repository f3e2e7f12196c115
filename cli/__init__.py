"""The `featcache` command. It parses and prints; heavy imports wait inside the commands, so help is instant."""

import atexit
import gc
import io
import sys

import typer

from featcache.errors import FeatcacheError

from . import auditing, caches, demo, export_command, finetuning, predicting, reports, search_command, training
from .options import OnceEach

app = typer.Typer(
    cls=OnceEach,
    help="Extract image and text features once, then train heads on them in seconds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(demo.commands)
app.add_typer(caches.commands)
app.add_typer(auditing.commands)
app.add_typer(export_command.commands)
app.add_typer(training.commands)
app.add_typer(predicting.commands)
app.add_typer(search_command.commands)
app.add_typer(finetuning.commands)
app.add_typer(reports.commands)


def main() -> None:
    # Importing torch makes a million lasting objects, which the collector would walk many times, and again at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a class's name, as on Windows when redirected
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="featcache")
    except FeatcacheError as error:
        _fail(str(error))
    except OSError as error:
        if error.filename is None:
            raise
        _fail(f"Cannot use {error.filename} ({error.strerror}); check the path, its permissions and its disk.")


def _fail(message: str) -> None:
    from .output import plain

    sys.exit(f"Error: {plain(message)}")
