"""What a sweep was asked to do, from arguments and from a TOML file."""

import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

from featcache.errors import FeatcacheError
from featcache.tasks import Metric

from ..config import validated
from ..data.thinning import Size
from ..runs.run import RECORD


def listed(value: Any) -> list[Any]:
    if isinstance(value, str | type) or not hasattr(value, "__iter__"):
        return [value]
    return value.tolist() if hasattr(value, "tolist") else list(value)


Listed = BeforeValidator(listed)


class Plan(BaseModel):
    """The keys of a `--config` file."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    heads: Annotated[list[Any], Listed] = []
    preset: str | None = None
    variants: list[dict[str, Any]] = []
    """Each variant has a `head`, and may have a `name` and settings."""
    backbones: Annotated[list[str], Listed] = []
    recipe: Literal["default", "paper"] = "default"
    settings: dict[str, Annotated[list[Any], Listed, Field(min_length=1)]] = {}
    tune: dict[str, Annotated[list[Any], Listed, Field(min_length=2)]] = {}
    """Settings whose best value on validation is chosen for each variant."""
    seeds: int = Field(3, ge=1, le=1000)
    shots: Annotated[list[PositiveInt], Listed] = []
    imbalance: Annotated[list[Annotated[float, Field(ge=1, allow_inf_nan=False)]], Listed] = []
    draws: int = Field(1, ge=1, le=1000)
    folds: int | None = Field(None, ge=2)
    final: bool = False
    """Whether the chosen head is fitted again on all labelled rows."""
    metric: Metric | None = None
    bounds: tuple[NonNegativeInt, NonNegativeInt] | None = None
    baseline: str | None = None
    by: str | None = None
    hold_out: dict[str, str] = {}
    table: str | None = None
    """The file of an edited table."""
    task: str | None = None
    """How the labels of that table are read, if not as they look."""

    @property
    def sizes(self) -> list[Size]:
        sizes = *(Size("shots", k) for k in self.shots), *(Size("imbalance", ratio) for ratio in self.imbalance)
        return list(dict.fromkeys(sizes))

    @property
    def splits(self) -> int:
        """Draws are other splits, unless the training rows are thinned."""
        return 1 if self.sizes else self.draws

    def draw_of(self, seed: int) -> int:
        """The seeds count on from one draw to the next."""
        return seed // self.seeds

    def split_of(self, seed: int) -> int:
        return self.draw_of(seed) % self.splits


def make_plan(file: Path | None, arguments: Mapping[str, Any]) -> Plan:
    """Arguments that are not None override the file. The settings of the two are merged key by key."""
    values = _read(file) if file else {}
    given = {key: value for key, value in arguments.items() if value is not None}
    for key, other in (("shots", "imbalance"), ("imbalance", "shots")):
        if key in given:
            values.pop(other, None)
    for key, other in (("settings", "tune"), ("tune", "settings")):
        if isinstance(values.get(key), dict):
            kept = {name: v for name, v in _dotted(values[key]).items() if name not in (arguments.get(other) or {})}
            given[key] = kept | dict(arguments.get(key) or {})
    plan = validated(Plan, values | given, "option")
    if file and (file.parent / RECORD).exists():
        _refuse_code_of_run(file, plan, arguments)
    if plan.draws > 1 and "seeds" not in plan.model_fields_set:  # every draw has new seeds anyway
        plan = plan.model_copy(update={"seeds": 1})
    if plan.shots and plan.imbalance:
        raise FeatcacheError("--shots and --imbalance both thin the training rows; give one of them.")
    if plan.final and plan.sizes:
        raise FeatcacheError(
            f"--final trains on all labelled rows, and --{plan.sizes[0].kind} would choose its head for a few of them; "
            "drop one of the two."
        )
    for key in plan.tune.keys() & plan.settings.keys():
        raise FeatcacheError(f"The setting {key} is in both --set and --tune; drop one.")
    if plan.bounds and plan.bounds[0] > plan.bounds[1]:
        raise FeatcacheError(f"The bounds {plan.bounds} are the wrong way round; give the lower one first.")
    return plan


def _read(file: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FeatcacheError(f"Cannot read {file} ({error.strerror}); check the path.") from None
    except ValueError as error:
        raise FeatcacheError(f"{file} is not TOML in UTF-8 ({error}); correct it.") from None
    table = {"table": str(file.parent / values["table"])} if isinstance(values.get("table"), str) else {}
    return with_code_files(values, lambda name: str(file.parent / name)) | table


def with_code_files(value: Any, change: Callable[[str], object], key: str = "") -> Any:
    """A plan's values, with `change` applied to each file of a head or a loss."""
    if isinstance(value, Mapping) and key != "hold_out":
        return {name: with_code_files(inner, change, name.rpartition(".")[2]) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [with_code_files(inner, change, key) for inner in value]
    is_code = key in ("heads", "head", "loss") and isinstance(value, str | Path) and ".py" in str(value)
    return change(str(value)) if is_code else value


def _refuse_code_of_run(file: Path, plan: Plan, arguments: Mapping[str, Any]) -> None:
    """A run may come from anyone, so a file that only its plan names is not executed."""
    named, given = set[str](), set[str]()
    with_code_files(plan.model_dump(), named.add)
    with_code_files(arguments, given.add)
    for code in sorted(named - given):
        raise FeatcacheError(
            f"{file} would run {code}, and a run's plan never runs code unasked; if you trust that file, give it "
            "yourself with --head or --set, or copy the plan and its table out of the run."
        )


def _dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested tables into dotted keys, since TOML reads `cmltnet.lr = 1` as a table within a table."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= {f"{key}.{inner}": v for inner, v in value.items()} if isinstance(value, dict) else {key: value}
    return flat
