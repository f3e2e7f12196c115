"""A run's `plan.toml`, which `--config` takes to repeat the run, and the edited table that goes with it."""

import json
from pathlib import Path
from typing import Any

import tomli_w

from featcache.data.tables.table_files import write_table

from ..data.study import Study
from ..registry import find_head
from .plan import Plan, with_code_files

PLAN, TABLE = "plan.toml", "table.csv"


def write_plan(folder: Path, plan: Plan, study: Study) -> None:
    """The backbones are named, so that the plan means the same once the cache has more."""
    left_out = {"table", "task", *{"seeds"} - plan.model_fields_set}  # the default seeds depend on the draws
    left_out |= set() if plan.final else {"final"}
    values = with_code_files(plan.model_dump(exclude=left_out), lambda name: str(Path(name).absolute()))
    if not plan.backbones and not any("+" in name for name in study.cache.backbones):
        values["backbones"] = ["+".join(study.cache.backbones)]
    for key in ("settings", "tune"):
        values[key] = {name: ["auto" if v is None else v for v in options] for name, options in values[key].items()}
    if study.edited:
        write_table(study.as_given(study.frame), folder / TABLE)
        values |= {"table": TABLE, "task": str(study.task)}

    def written(value: Any) -> Any:
        """A class from Python has no file, so the plan can only name it, and the heads must be given again."""
        if isinstance(value, type):
            return find_head(value, study.task).name
        return value.item() if hasattr(value, "item") else str(value)

    given = {key: value for key, value in values.items() if value not in (None, [], {})}
    (folder / PLAN).write_text(tomli_w.dumps(json.loads(json.dumps(given, default=written))), encoding="utf-8")
