"""From values by dotted key to checked, frozen settings."""

import dataclasses
import difflib
import math
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from coins_jax.core.errors import UserError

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
        return f"at least {self.low}" + (
            f" and below {self.high:,.0f}" if self.high < math.inf else ""
        )


Positive = typing.Annotated[int, Range(1)]
Count = typing.Annotated[int, Range(0, 2**31)]
# Bounded, so that float32 holds it.
Amount = typing.Annotated[float, Range(0, 1e9)]
Share = typing.Annotated[float, Range(0, 1)]
Name = typing.Annotated[str, str.lower]
Dtype = typing.Literal["auto", "float32", "bfloat16", "int8"]


@dataclasses.dataclass(frozen=True)
class Adapters:
    # 0 trains every weight.
    rank: typing.Annotated[int, Range(0, 1025)] = 0
    # Their learning rate over the stage's.
    boost: Amount = 10.0


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def identity(settings: Any, inputs: Collection[str], hashes: Mapping[str, str]) -> dict[str, Any]:
    """The settings that results depend on. `inputs` count by their `hashes`, not their name."""
    values = flatten(dataclasses.asdict(settings))
    unused = MACHINE if settings.adapters.rank else (*MACHINE, "adapters.")
    kept = {key: value for key, value in values if not (key in inputs or key.startswith(unused))}
    return kept | {f"content of {key}": digest for key, digest in hashes.items()}


def build[Settings](cls: type[Settings], values: Mapping[str, Any]) -> Settings:
    """The nested dataclass `cls` from values by dotted key, which may still be flags' strings."""
    used: list[str] = []

    def make(kind: Any, key: str) -> Any:
        if dataclasses.is_dataclass(kind) and isinstance(kind, type):
            hints = typing.get_type_hints(kind, include_extras=True).items()
            return kind(**{name: make(hint, f"{key}.{name}".lstrip(".")) for name, hint in hints})
        if key not in values:
            raise UserError(f"the settings lack the key {key}; restore it")
        used.append(key)
        return checked(kind, key, values[key])

    settings = make(cls, "")
    for key in sorted(values.keys() - used):
        similar = difflib.get_close_matches(key, used, cutoff=0.5)
        remedy = f"did you mean {' or '.join(similar)}?" if similar else "see docs/configuration.md"
        raise UserError(f"unknown config key {key}; {remedy}")
    return settings


def checked(kind: Any, key: str, value: Any) -> Any:
    is_huge = isinstance(value, int) and value.bit_length() > 64
    text = "a huge number" if is_huge else str(value)
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if kind is str:
        return text
    if kind == Name:
        return text.lower()
    if origin is typing.Literal or kind is bool:
        choices = {str(option).lower(): option for option in options or (True, False)}
        if text.lower() not in choices:
            raise UserError(f"{key}={text:.40} is not allowed; use one of {', '.join(choices)}")
        return choices[text.lower()]
    number, bounds = options
    try:
        if (parsed := number(text)) in bounds:
            return parsed
    except ValueError:
        pass
    noun = "a whole number" if number is int else "a number"
    raise UserError(f"{key}={text:.40} is not allowed; give {noun}, {bounds}")
