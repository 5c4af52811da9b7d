"""EREC: BERT with a stream of event-graph embeddings, for causal choice and story endings."""

# Everything heavy is imported on first use, so that the commands' help starts at once.
import os
from typing import TYPE_CHECKING, Any

from coins_jax.core.errors import UserError
from coins_jax.core.process import as_guest
from coins_jax.core.process import tune as tune_process

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from coins_jax.core.configs import Dtype
    from coins_jax.core.progress import Callback
    from erec_jax.api import Model

__all__ = ["UserError", "get_config", "load", "train", "tune_process"]


@as_guest()
def load(path: str | os.PathLike[str], *, dtype: "Dtype | None" = None) -> "Model":
    """The trained model of a workdir or an Orbax export, which may be on the hub."""
    from coins_jax.core.io import files
    from coins_jax.core.workflow import hub
    from erec_jax.api import Model
    from erec_jax.pipeline.prediction import Predictor

    return Model(Predictor.load(files.real(hub.locate(path)), dtype))


def get_config(preset: str = "", *, method: str = "erec") -> "ConfigDict":
    """The settings of `method`, to change and give to `train`. A preset is paper or tiny."""
    from coins_jax.core.workflow import api

    return api.get_config("erec", preset, method)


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
    from erec_jax.pipeline import assembly

    return api.train(assembly.build, config, workdir, callback, redo=redo, reuse=reuse)
