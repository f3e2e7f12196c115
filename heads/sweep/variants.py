"""A plan's variants: its heads, times its backbones, times the values of its settings."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from featcache.errors import FeatcacheError, unknown
from featcache.progress import Progress
from featcache.store import Cache
from featcache.tasks import Task

from ..base import ClosedFormHead, Head
from ..config import Config, LayerChoice, chosen_layers
from ..data.needs import absent_kind
from ..data.study import Study
from ..data.thinning import Size
from ..losses import configured, find_loss, idle_settings
from ..registry import find_head
from ..user_files import Entry
from .plan import Plan
from .presets import PRESETS, Row

Settings = Mapping[str, Any]

MOST_VARIANTS = 10_000
LOSS_SETTINGS = ("loss", "gamma", "alpha")


@dataclass(frozen=True)
class Variant:
    name: str
    head: Entry[Head]
    config: Config
    backbones: tuple[str, ...]
    family: str
    """The name that is common to all variants that differ only in the settings in `swept`."""
    swept: Mapping[str, Any]
    tuned: tuple[str, ...] = ()
    """The keys of `swept` whose best value is chosen, so that only one of those variants gets a row in the table."""
    size: Size | None = None

    @property
    def row(self) -> str:
        """The name of its row in the table."""
        return _name(self.family, {key: v for key, v in self.swept.items() if key not in self.tuned}, self.size)

    @property
    def tuned_to(self) -> str:
        return _spelled({key: self.swept[key] for key in self.tuned})

    @property
    def borrows(self) -> bool:
        return issubclass(self.head.kind, ClosedFormHead) and self.head.kind.borrows


def expand(plan: Plan, study: Study, progress: Progress) -> list[Variant]:
    """All the variants of a plan. Every one is checked here, so that a mistake shows before any training."""
    task, cached = study.task, study.cache.backbones
    plan = plan.model_copy(update={"settings": plan.settings | plan.tune})
    choices = list(dict.fromkeys(_joined(name, study.cache) for name in plan.backbones)) or [tuple(cached)]
    if not plan.backbones and len(cached) > 1:
        progress.note(f"Joining the cache's backbones, {' and '.join(cached)}; --backbone picks or compares them.")
    rows = _rows(plan, task, tuple(dict.fromkeys(itertools.chain(*choices))))
    heads = [find_head(row.head, task) for row in rows]
    rows = [replace(row, name=row.name or head.name) for row, head in zip(rows, heads, strict=True)]
    for at in (at for at, head in enumerate(heads) if "objects" in head.kind.needs and study.cache.detector):
        rows[at] = replace(rows[at], backbones=(str(study.cache.detector),))
    keys = [_keys(row, head, plan.settings) for row, head in zip(rows, heads, strict=True)]
    if (values := plan.settings.get("layers")) and any(meant := [_has_own_layers(head) for head in heads]):
        numeric = any(str(value).isdecimal() for value in values)
        if numeric or any(is_own and not head.ours for is_own, head in zip(meant, heads, strict=True)):
            for others in (each for each, is_own in zip(keys, meant, strict=True) if not is_own):
                others.pop("layers", None)
    grids = [{field: plan.settings[key] for key, field in own.items() if key in plan.settings} for own in keys]
    _refuse_unused(plan.settings, rows, {key for own in keys for key in own})
    sizes = [math.prod(map(len, grid.values())) for grid in grids]
    sizes = [size if row.backbones else size * len(choices) for row, size in zip(rows, sizes, strict=True)]
    if (size := sum(sizes) * max(len(plan.sizes), 1)) > MOST_VARIANTS:
        raise FeatcacheError(f"This sweep has {size:,} variants and the limit is {MOST_VARIANTS:,}; try fewer values.")

    variants = []
    lacking: dict[str, list[str | None]] = defaultdict(list)  # by key: what each variant needs for it to matter
    for row, head, grid, own in zip(rows, heads, grids, keys, strict=True):
        for backbones in [row.backbones] if row.backbones else choices:
            family = str(row.name) + (f"@{'+'.join(backbones)}" if len(choices) > 1 and not row.backbones else "")
            if reason := study.lacks(head.kind, backbones):
                if not row.optional:
                    raise FeatcacheError(f"The head {head.name} {reason}.")
                progress.note(f"Skipping {family}: it {reason}.")
                continue
            fixed = {**(head.kind.paper if plan.recipe == "paper" else {}), **row.usual, **row.settings}
            deciding = {field: key for key, field in own.items() if key in plan.settings}
            for variant in _grid(family, head, backbones, fixed, grid, task):
                variants.append(replace(variant, tuned=tuple(f for f in variant.swept if deciding[f] in plan.tune)))
                if "layers" in {*fixed, *grid} and chosen_layers(variant.config) != "none":
                    _require_layers(study, backbones)
                idle = idle_settings(variant.config, task) if head.ours else {}
                for key, field in own.items():
                    if key in plan.settings:
                        lacking[key].append(idle.get(field))
    for key, conditions in lacking.items():
        if all(conditions):
            raise FeatcacheError(f"The setting {key} would change nothing, as it matters only with {conditions[0]}.")
    if repeated := [name for name, count in Counter(variant.name for variant in variants).items() if count > 1]:
        raise FeatcacheError(f"Two variants would both be called {repeated[0]!r}; drop one, or name it in --config.")
    if not variants:
        raise FeatcacheError("None of these heads can train on this cache; see the notes above for what they need.")
    if plan.tune and not study.folds:
        raise FeatcacheError("--tune chooses on validation rows, and none can be held out here; use --set.")
    sized = [replace(v, name=_name(v.family, v.swept, size), size=size) for size in plan.sizes for v in variants]
    if plan.sizes or plan.draws > 1:
        _refuse_unfit_draws(sized or variants, plan, study)
    return sized or variants


def _refuse_unfit_draws(variants: Sequence[Variant], plan: Plan, study: Study) -> None:
    if plan.imbalance and not study.task.exclusive:
        raise FeatcacheError(
            f"--imbalance needs one label a row, and this task is {study.task.long_name}; use --shots."
        )
    read = {r.name: r for v in variants for r in study.encoders(v.head.kind, v.config, v.backbones)}
    for name in (name for name, record in read.items() if study.is_tuned(record)):
        raise FeatcacheError(
            f"{name} was fine-tuned on the training rows, so it has learned the labels that a draw would leave out; "
            "choose an untuned --backbone."
        )
    wordy = {variant.head.name for variant in variants if "words" in variant.head.kind.needs}
    for size, draw in itertools.product({variant.size for variant in variants}, range(plan.draws)):
        drawn = study.drawn(size, draw)
        if wordy and any((drawn.parts(fold)[0]["words"] == "").all() for fold in study.fitted_folds):
            raise FeatcacheError(f"A draw has no training row with words, which {min(wordy)} needs; draw more rows.")


def by_row(variants: Sequence[Variant]) -> list[list[Variant]]:
    """For each row of the table, the variants among which `--tune` chooses."""
    rows = defaultdict(list)
    for variant in variants:
        rows[variant.row].append(variant)
    return list(rows.values())


def _has_own_layers(head: Entry[Head]) -> bool:
    """Whether `layers` means something else to this head, such as its depth. A value meant for it is not for others."""
    field = head.kind.Config.model_fields.get("layers")
    return field is not None and not isinstance(field.default, LayerChoice)


def _require_layers(study: Study, backbones: Sequence[str]) -> None:
    if not any("layers" in study.cache.encoder(name).extras for name in backbones):
        raise FeatcacheError(f"The setting layers needs {absent_kind('layers', backbones[0])}.")


def _rows(plan: Plan, task: Task, backbones: Sequence[str]) -> list[Row]:
    if plan.preset is not None and plan.preset not in PRESETS:
        raise unknown("preset", plan.preset, PRESETS)
    rows = PRESETS[plan.preset](backbones) if plan.preset else []
    if task.ranks:  # it has only a contrastive loss, so the rows that vary the loss would all be one model
        rows = [row for row in rows if all(row.settings.get(k) == rows[0].settings.get(k) for k in LOSS_SETTINGS)]
    rows += [Row(None, head) for head in plan.heads]
    for variant in plan.variants:
        settings = dict(variant)
        if "head" not in settings:
            raise FeatcacheError(f'The variant {variant} names no head; add one, as in head = "cmltnet".')
        rows.append(Row(settings.pop("name", None), settings.pop("head"), settings))
    return rows or [Row(None, head, optional=True) for head in task.default_heads]


def _joined(name: str, cache: Cache) -> tuple[str, ...]:
    """The backbones that `name` joins. The name of a run stands for all the backbones that it fine-tuned."""
    cached = cache.backbones
    tuned = tuple(each for each in cached if each.startswith(f"{name}-") and cache.encoder(each).learned)
    parts = (name,) if name in cached else tuned or tuple(dict.fromkeys(name.split("+")))
    for part in parts:
        if part not in cached:
            raise unknown("cached backbone", part, cached)
    return parts


def _keys(row: Row, head: Entry[Head], settings: Mapping[str, list[Any]]) -> dict[str, str]:
    """The setting that each valid key names, for this row and its losses. The more specific keys come last."""
    prefixes, fields = ("", f"{head.name}.", f"{row.name}."), list(head.kind.Config.model_fields)
    if "loss" in fields:
        swept = [loss for prefix in prefixes for loss in settings.get(f"{prefix}loss", ())]
        fields += _loss_fields([row.settings["loss"]] if "loss" in row.settings else swept)
    return {prefix + field: field for prefix in prefixes for field in fields if field not in row.settings}


def _loss_fields(losses: Sequence[Any]) -> list[str]:
    return [field for loss in losses for field in find_loss(loss).kind.Config.model_fields]


def _refuse_unused(settings: Mapping[str, Any], rows: Sequence[Row], known: set[str]) -> None:
    for key in settings.keys() - known:
        if any(key in row.settings for row in rows):
            raise FeatcacheError(f"Every variant that has the setting {key!r} fixes its value; drop it from --set.")
        raise unknown("setting of these heads called", key, (k for k in known if ("." in k) == ("." in key)))


def _grid(
    family: str, head: Entry[Head], backbones: tuple[str, ...], fixed: Settings, grid: Settings, task: Task
) -> Iterator[Variant]:
    """A variant for each combination of the lists of values in `grid`."""
    fields = head.kind.Config.model_fields
    automatic = {key for key, field in fields.items() if field.default is None}  # "auto" means None for these
    for values in itertools.product(*grid.values()):
        chosen = {**fixed, **dict(zip(grid, values, strict=True))}
        read = {*fields, *fixed, *_loss_fields([chosen.get("loss", "ce")])}  # leaves out other losses' settings
        if any(chosen[key] != grid[key][0] for key in grid.keys() - read):
            continue
        given = {k: None if k in automatic and v == "auto" else v for k, v in chosen.items() if k in read}
        config = configured(head.kind.Config, given, task)
        settled = {**chosen, **dict(config), **getattr(config, "loss_settings", {})}
        swept = {key: settled[key] for key, options in grid.items() if len(options) > 1 and key in read}
        yield Variant(_name(family, swept), head, config, backbones, family, swept)


def _name(family: str, swept: Mapping[str, Any], size: Size | None = None) -> str:
    return family + (f":{_spelled(swept)}" if swept else "") + (f"/{size}" if size else "")


def _spelled(settings: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={_shown(value)}" for key, value in settings.items())


def _shown(value: Any) -> str:
    if isinstance(value, str) and ".py" in value:  # its folder differs between machines, and is private
        return Path(value).name
    if isinstance(value, float):
        return f"{value:.10g}"
    return "auto" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
