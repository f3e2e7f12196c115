"""What a sweep was asked to do, from arguments and from a TOML file."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt

from featcache.errors import FeatcacheError
from featcache.tasks import Metric

from ..config import validated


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
    seeds: int = Field(3, ge=1, le=1000)
    folds: int | None = Field(None, ge=2)
    metric: Metric | None = None
    bounds: tuple[NonNegativeInt, NonNegativeInt] | None = None
    baseline: str | None = None
    by: str | None = None
    hold_out: dict[str, str] = {}


def make_plan(file: Path | None, arguments: Mapping[str, Any]) -> Plan:
    """Arguments that are not None override the file. The settings of the two are merged key by key."""
    values = _read(file) if file else {}
    given = {key: value for key, value in arguments.items() if value is not None}
    if isinstance(values.get("settings"), dict):
        given["settings"] = _dotted(values["settings"]) | dict(given.get("settings", {}))
    plan = validated(Plan, values | given, "option")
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

    def located(value: Any, key: str = "") -> Any:
        """Resolve the files of heads and losses, which are named relative to the config file."""
        if isinstance(value, dict):
            return {name: located(inner, name.rpartition(".")[2]) for name, inner in value.items()}
        if isinstance(value, list):
            return [located(inner, key) for inner in value]
        return str(file.parent / value) if key in ("heads", "head", "loss") and ".py" in str(value) else value

    return located(values)


def _dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested tables into dotted keys, since TOML reads `cmltnet.lr = 1` as a table within a table."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= {f"{key}.{inner}": v for inner, v in value.items()} if isinstance(value, dict) else {key: value}
    return flat
