"""What the Python interfaces of both systems share."""

from typing import TYPE_CHECKING, Any

from etils.epath import Path, PathLike
from ml_collections import ConfigDict

from coins_jax.core import cli, configs

if TYPE_CHECKING:
    from coins_jax.core.pipeline import Build


def get_config(system: str, preset: str, method: str) -> ConfigDict:
    config = configs.load(f"{system}:{preset}", cli.shipped_configs())
    config.method = method
    # Applied now, so that it cannot overrule what the caller sets.
    if method in config.for_method:
        config.update_from_flattened_dict(
            dict(configs.flatten(config.for_method[method].to_dict()))
        )
        del config.for_method[method]
    return config.lock()


def train(
    build: "Build", config: ConfigDict, workdir: PathLike, redo: str | None, reuse: bool
) -> dict[str, Any]:
    from coins_jax.core import runtime

    runtime.tune()
    folder = Path(workdir).expanduser()
    return build(configs.resolve(config, {}), folder, 0).execute(folder, redo=redo, reuse=reuse)
