"""The manual is true: `sh`, `python` and `toml` blocks run, other blocks' commands parse, and links lead somewhere.

Examples run after `featcache demo`, here on a few of its emoji and with tiny models under the real ones' names.
"""

import re
import shlex
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import typer.main
from typer.testing import CliRunner

from featcache.cli import app
from featcache.encoders.names import SHORT_NAMES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands(block):
    lines = re.findall(r"(?:^|-m )featcache (.*)", block.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def featcache(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.fixture(scope="module")
def after_demo(tmp_path_factory, tiny_hf_clip, tiny_hf_vit, tiny_timm, tiny_bert, tiny_detr):
    home = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr("featcache.heads.training.loop.epochs", lambda *arguments: 1)
        tiny = {"clip-b32": tiny_hf_clip, "resnet18": tiny_timm, "mbert": tiny_bert, "minilm-multilingual": tiny_bert}
        tiny |= {"siglip2-b16": tiny_hf_clip, "dinov2-s": tiny_hf_vit}
        for name, folder in (tiny | {"detr": tiny_detr}).items():
            patch.delitem(SHORT_NAMES, name)
            shutil.copytree(folder, name)
        shutil.copytree(ROOT / "docs" / "examples", "docs/examples")
        emoji = Path("featcache-demo/emoji")
        with zipfile.ZipFile(ROOT / "featcache" / "emoji.zip") as archive:
            archive.extractall(emoji)
        table, names = (pd.read_csv(emoji / file, keep_default_na=False) for file in ("table.csv", "names.csv"))
        table = table[table.label.isin(["face-smiling", "food-fruit", "animal-bird"])]
        table.to_csv(emoji / "table.csv", index=False)
        names[names.image.isin(table.image)].to_csv(emoji / "names.csv", index=False)
        featcache("demo")
        yield


def test_examples_run(page, after_demo):
    variables = {}
    for language, block in blocks(page):
        if language == "python":
            exec(block, variables)
        elif language == "toml":
            Path("sweep.toml").write_text(block)
            featcache("train-heads", "featcache-demo/cache", "--config", "sweep.toml")
        for name, *arguments in commands(block):
            if language == "sh":
                featcache(name, *arguments)
            else:
                assert typer.main.get_command(app).commands[name].make_context(name, arguments).args == []


def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
