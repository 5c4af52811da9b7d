"""COINS: story completion with contextualised inference rules (Paul and Frank, 2021)."""

# Everything heavy is imported on first use, so that the commands' help starts at once.
import os
from typing import TYPE_CHECKING, Any

from coins_jax.core.errors import UserError
from coins_jax.core.process import as_guest
from coins_jax.core.process import tune as tune_process

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from coins_jax.api import Model
    from coins_jax.core.configs import Dtype
    from coins_jax.core.progress import Callback

__version__ = "0.1.0"
__all__ = ["UserError", "compare", "get_config", "judge", "load", "train", "tune_process"]


@as_guest()
def load(
    path: str | os.PathLike[str], *, dtype: "Dtype | None" = None, batch_size: int = 0
) -> "Model":
    """The trained model of a workdir or an export, which may be on the hub; or "starter"."""
    from coins_jax import methods
    from coins_jax.api import Model
    from coins_jax.core.io import files
    from coins_jax.core.workflow import hub

    model = Model(methods.load(files.real(hub.locate(path)), dtype=dtype, batch_size=batch_size))
    model.method.load()
    return model


def judge(stories: Any, references: Any = ()) -> dict[str, Any]:
    """The judge's figures for completed stories, and each one's verdict under `verdicts`."""
    from coins_jax.evaluation import api

    return api.judge(stories, references)


def compare(first: Any, second: Any, references: Any = (), *, examples: int = 5) -> dict[str, Any]:
    """Two systems' paired differences under the judge, and the stories where they differ most."""
    from coins_jax.evaluation import api

    return api.compare(first, second, references, examples)


def get_config(preset: str = "", *, method: str = "coins") -> "ConfigDict":
    """The settings of `method`, to change and give to `train`. Commas join several presets."""
    from coins_jax.core.workflow import api

    return api.get_config("coins", preset, method)


@as_guest()
def train(
    config: "ConfigDict",
    workdir: str | os.PathLike[str],
    *,
    redo: str | None = None,
    reuse: bool = False,
    callback: "Callback | None" = None,
) -> dict[str, Any]:
    """Runs or continues the pipeline, and returns what its results.json holds."""
    from coins_jax.core.workflow import api
    from coins_jax.pipeline import assembly

    return api.train(assembly.build, config, workdir, callback, redo=redo, reuse=reuse)
