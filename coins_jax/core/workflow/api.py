"""What the Python interfaces of both systems share."""

from typing import TYPE_CHECKING, Any

from etils.epath import PathLike
from ml_collections import ConfigDict

from coins_jax.core import config_files
from coins_jax.core.io import files

if TYPE_CHECKING:
    from coins_jax.core.workflow.pipeline import Build


def get_config(system: str, preset: str, method: str) -> ConfigDict:
    config = config_files.load(f"{system}:{preset}")
    config.method = method
    return config.lock()


def train(
    build: "Build", config: ConfigDict, workdir: PathLike, redo: str | None, reuse: bool
) -> dict[str, Any]:
    folder = files.real(workdir)
    return build(config_files.resolve(config, {}), folder, 0).execute(
        folder, redo=redo, reuse=reuse
    )
