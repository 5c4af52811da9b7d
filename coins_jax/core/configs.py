"""From a config file and `--config.KEY=VALUE` flags to checked, frozen settings."""

import dataclasses
import difflib
import math
import re
import runpy
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

from etils.epath import Path, PathLike

from coins_jax.core import files
from coins_jax.core.errors import UserError

if typing.TYPE_CHECKING:
    from ml_collections import ConfigDict

Settings = TypeVar("Settings")

# The starts of the keys that say how a run uses its machine.
MACHINE = ("mesh.", "remat", "rows_per_device", "decode_batch_size", "checkpoint_minutes")


@dataclasses.dataclass(frozen=True)
class Range:
    """Marks an `Annotated` number as at least `low` and below `high`."""

    low: float
    high: float = math.inf

    def __contains__(self, value: float) -> bool:
        return self.low <= value < self.high

    def __str__(self) -> str:
        return f"at least {self.low}" + (f" and below {self.high}" if self.high < math.inf else "")


Positive = typing.Annotated[int, Range(1)]
Count = typing.Annotated[int, Range(0, 2**31)]
Amount = typing.Annotated[float, Range(0)]
Share = typing.Annotated[float, Range(0, 1)]
Name = typing.Annotated[str, str.lower]
Dtype = typing.Literal["auto", "float32", "bfloat16"]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def identity(settings: Any, inputs: Collection[str], hashes: Mapping[str, str]) -> dict[str, Any]:
    """The settings that results depend on. `inputs` count by their `hashes`, not their name."""
    values = flatten(dataclasses.asdict(settings))
    kept = {key: value for key, value in values if not (key in inputs or key.startswith(MACHINE))}
    return kept | {f"content of {key}": digest for key, digest in hashes.items()}


def defaults(settings: Any) -> dict[str, Any]:
    """By dotted key: the values that hold where a config or a stored run lacks the key."""
    found = {}
    for field in dataclasses.fields(settings):
        if dataclasses.is_dataclass(value := getattr(settings, field.name)):
            found[field.name] = defaults(value)
        elif field.default is not dataclasses.MISSING:
            found[field.name] = field.default
    return dict(flatten(found))


def split_spec(spec: str) -> list[str]:
    """The file and the preset of `FILE[:PRESET]`."""
    return re.split(r":(?!//)", spec + ":")[:2]


def read_config(
    spec: str, shipped: PathLike, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    return resolve(load(spec, shipped), overrides or {})


def load(spec: str, shipped: PathLike) -> "ConfigDict":
    """The config of `FILE[:PRESET]`. FILE may also name a config in `shipped`."""
    name, preset = split_spec(spec)
    path = next((p for p in (Path(name), Path(shipped, f"{name}.py")) if p.is_file()), None)
    if path is None or path.suffix != ".py":
        raise UserError(f"--config={spec}: no such Python file; name one, or a shipped config")
    module = runpy.run_path(str(files.local(path)))
    if "get_config" not in module:
        raise UserError(f"{path}: defines no get_config(); start from a copy of a shipped config")
    if preset and preset not in module.get("PRESETS", [preset]):
        presets = ", ".join(filter(None, module["PRESETS"]))
        raise UserError(f"--config={spec}: unknown preset {preset!r}; use one of {presets}")
    return module["get_config"](*filter(None, [preset]))


def resolve(given: "ConfigDict", overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Values by dotted key. The method's section of `for_method` wins, and `overrides` over it."""
    config = given.to_dict()
    method = str(overrides.get("method", config.get("method"))).lower()
    special = config.pop("for_method", {}).get(method, {})
    return {**dict(flatten(config)), **dict(flatten(special)), **overrides}


def build(cls: type[Settings], values: Mapping[str, Any]) -> Settings:
    """The nested dataclass `cls` from values by dotted key, which may still be flags' strings."""
    used: list[str] = []

    def make(kind: Any, key: str, default: Any = None) -> Any:
        if dataclasses.is_dataclass(kind) and isinstance(kind, type):
            hints = typing.get_type_hints(kind, include_extras=True).items()
            return kind(
                **{
                    name: make(hint, f"{key}.{name}".lstrip("."), getattr(kind, name, None))
                    for name, hint in hints
                }
            )
        if key not in values and default is None:
            raise UserError(f"the config lacks the key {key}; start from a shipped config")
        used.append(key)
        return checked(kind, key, values.get(key, default))

    settings = make(cls, "")
    for key in sorted(values.keys() - used):
        similar = difflib.get_close_matches(key, used, cutoff=0.5)
        remedy = f"did you mean {' or '.join(similar)}?" if similar else "see docs/configuration.md"
        raise UserError(f"unknown config key {key}; {remedy}")
    return settings


def checked(kind: Any, key: str, value: Any) -> Any:
    text, origin, options = str(value), typing.get_origin(kind), typing.get_args(kind)
    if kind is str:
        return text
    if kind == Name:
        return text.lower()
    if origin is typing.Literal or kind is bool:
        choices = {str(option).lower(): option for option in options or (True, False)}
        if text.lower() not in choices:
            raise UserError(f"{key}={value} is not allowed; use one of {', '.join(choices)}")
        return choices[text.lower()]
    number, bounds = options
    try:
        if (parsed := number(text)) in bounds:
            return parsed
    except ValueError:
        pass
    noun = "a whole number" if number is int else "a number"
    raise UserError(f"{key}={value} is not allowed; give {noun}, {bounds}")
