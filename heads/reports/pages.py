"""Filling templates, which escape all that they are given, and writing what a report consists of."""

import base64
from contextlib import suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from featcache.atomic_files import output
from featcache.errors import FeatcacheError

from .answer import verdict
from .charts import Layout

if TYPE_CHECKING:
    from PIL import Image


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def refuse_others_file(path: Path) -> None:
    """Each page and figure of ours names featcache. Any other is the user's, as the first file of `--out *.png` is."""
    with suppress(OSError):  # writing will name the cause
        if path.is_file() and (content := path.read_bytes()) and b"featcache" not in content:
            raise FeatcacheError(f"{path} exists and featcache did not draw it; give --out another name.")


def write_page(path: Path, page: str) -> None:
    with output(path) as file:
        file.write(page.encode(errors="replace"))


def data_url(picture: "Image.Image") -> str:
    content = BytesIO()
    picture.save(content, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"Layout": Layout, "verdict": verdict}
    environment.filters["data_url"] = data_url
    return environment
