"""Config files: loading one, and what holds for a key that the user has not set."""

import copy
import importlib.resources
import re
import runpy
from collections.abc import Callable, Mapping
from typing import Any

from etils.epath import Path
from ml_collections import ConfigDict, FieldReference

from coins_jax.core import configs
from coins_jax.core.errors import UserError
from coins_jax.core.io import files


class _Method(FieldReference):
    """The config's `method`, and the `for_method` that its values follow."""

    def __init__(self, config: ConfigDict):
        super().__init__(config.method)
        self.sections = config.for_method

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The base class would copy its own attributes only.
        self.__dict__.update(state)


class _Default(FieldReference):
    """A value that yields to the method's section of `for_method`, whichever method is set now."""

    __setstate__ = _Method.__setstate__

    def __init__(self, value: Any, key: str, method: _Method):
        super().__init__(value)
        self.key, self.method = key, method

    def get(self) -> Any:
        section = self.method.sections.get(str(self.method.get()).lower(), {})
        return section.get(self.key, super().get())


def as_defaults(config: ConfigDict) -> ConfigDict:
    """Makes the values follow `for_method`. Whatever is assigned from now on wins over both."""
    method = _Method(config)
    del config.method
    config.method = method
    for key, value in configs.flatten(config.to_dict()):
        if key.partition(".")[0] not in ("method", "for_method") and value is not None:
            *sections, name = key.split(".")
            section = config[".".join(sections)] if sections else config
            # An assignment replaces the inner reference and leaves the outer.
            section[name] = FieldReference(_Default(value, key, method))
    return config


def apply_presets(
    config: ConfigDict, presets: Mapping[str, Callable[[ConfigDict], None]], names: str
) -> None:
    """`names` has commas between them. They apply in the order of `presets`, however given."""
    for name in sorted({*names.split(",")} - {""}, key=list(presets).index):
        presets[name](config)


def scale_batch(stage: ConfigDict, *, batch: int, rate: float) -> None:
    stage.batch_size *= batch
    stage.learning_rate *= rate


def split_spec(spec: str) -> list[str]:
    """The file and the preset of `FILE[:PRESET]`."""
    return re.split(r":(?!//)", spec + ":")[:2]


def load(spec: str) -> ConfigDict:
    """The config of `FILE[:PRESET]`. FILE may also name a shipped config."""
    name, preset = split_spec(spec)
    shipped = Path(str(importlib.resources.files("coins_jax.configs") / "coins.py")).parent
    path = next((p for p in (files.named(name), shipped / f"{name}.py") if p.is_file()), None)
    if path is None or path.suffix != ".py":
        raise UserError(f"--config={spec}: no such Python file; name one, or a shipped config")
    module = runpy.run_path(str(files.local(path)))
    if "get_config" not in module:
        raise UserError(f"{path}: defines no get_config(); start from a copy of a shipped config")
    for name in preset.split(",") if preset and "PRESETS" in module else ():
        if name not in module["PRESETS"]:
            presets = ", ".join(filter(None, module["PRESETS"]))
            raise UserError(f"--config={spec}: unknown preset {name!r}; use one of {presets}")
    return module["get_config"](*filter(None, [preset]))


def resolve(config: ConfigDict, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Values by dotted key, with `overrides` over the config's."""
    config = copy.deepcopy(config).unlock()
    if "for_method" in config:
        config.method = str(overrides.get("method", config.get("method", "")))
        if getattr(config.get_ref("method"), "sections", None) is not config.for_method:
            as_defaults(config)
    values = config.to_dict()
    special = values.pop("for_method", {}).get(str(values.get("method")).lower(), {})
    return {**dict(configs.flatten(special)), **dict(configs.flatten(values)), **overrides}


def read_config(spec: str, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    return resolve(load(spec), overrides or {})


def to_settings[Settings](cls: type[Settings], system: str, values: Mapping[str, Any]) -> Settings:
    """A key that `values` lack has the value that the system's shipped config gives it."""
    shipped = read_config(system, {"method": values.get("method") or system})
    return configs.build(cls, shipped | dict(values) | {"method": shipped["method"]})
