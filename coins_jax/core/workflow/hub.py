"""Finds the trained model that a user names: a folder, the starter, or an export on the hub."""

import os
import re

from etils.epath import Path, PathLike

from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.workflow import stages

_NAME = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>.+))?", re.ASCII)
STARTER = Path(__file__).parents[2] / "starter"


def locate(model: PathLike) -> Path:
    """A folder wins. So does its parent, so that a mistyped path is not sent to the hub."""
    if os.fspath(model) == STARTER.name and not os.path.lexists(model):
        return STARTER
    named = _NAME.fullmatch(os.fspath(model))
    if not named or os.path.lexists(named["owner"]):
        return files.named(model)

    import huggingface_hub as hub

    repository, revision = named["repository"], named["revision"]
    try:
        # The small file first, so that another kind of model is not downloaded whole.
        config = Path(hub.hf_hub_download(repository, stages.CONFIG, revision=revision))
        if "format_version" not in files.read_json(config):
            raise UserError(f"{model} on the hub holds no run; name an uploaded orbax export")
        return Path(hub.snapshot_download(repository, revision=config.parent.name))
    except (OSError, ValueError) as error:
        raise UserError(
            f"{model} holds no run here, and the Hugging Face hub did not serve it "
            f"({type(error).__name__}); check the name and the network"
        ) from error
