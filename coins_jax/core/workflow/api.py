"""What the Python interfaces of both systems share."""

from typing import TYPE_CHECKING, Any

from etils.epath import PathLike
from ml_collections import ConfigDict

from coins_jax.core import config_files
from coins_jax.core.io import files
from coins_jax.core.progress import Callback, listener

if TYPE_CHECKING:
    from coins_jax.core.workflow.pipeline import Build


def get_config(system: str, preset: str, method: str) -> ConfigDict:
    config = config_files.load(f"{system}:{preset}")
    config.method = method
    return config.lock()


def train(
    build: "Build", config: ConfigDict, workdir: PathLike, callback: Callback | None, **options: Any
) -> dict[str, Any]:
    from coins_jax.core.parallel import hosts

    folder, token = files.real(workdir), listener.set(callback)
    try:
        results = build(config_files.resolve(config, {}), folder, 0).execute(folder, **options)
    finally:
        listener.reset(token)
    if callback and hosts.is_leader():
        callback({f"test/{name}": value for name, value in results["test"].items()}, 0)
    return results
