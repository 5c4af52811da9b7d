"""Files of a pretrained model, from the Hugging Face hub or a folder."""

import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from coins_jax.core.errors import UserError


def find_file(model: str, name: str) -> Path | None:
    """The local path of one of the model's files, downloaded if need be; None if it has none."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None

    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(model, name))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        # Offline, the cache still knows which files the hub said it lacks.
        if isinstance(error, hub.errors.LocalEntryNotFoundError) and hub.try_to_load_from_cache(
            model, name
        ):
            return None
        raise UserError(
            f"model={model} is not a folder, and the Hugging Face hub did not serve it "
            f"({type(error).__name__}); check the name and the network, or name a local folder"
        ) from error


def require_file(model: str, name: str) -> Path:
    if path := find_file(model, name):
        return path
    raise UserError(f"model={model} has no {name}; name a model saved by `save_pretrained`")


def weight_files(model: str) -> list[Path]:
    """The safetensors files. Pickled checkpoints are never opened."""
    if whole := find_file(model, "model.safetensors"):
        files = [whole]
    elif index := find_file(model, "model.safetensors.index.json"):
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        files = [require_file(model, shard) for shard in sorted(shards)]
    else:
        raise UserError(f"model={model} has no model.safetensors; save it again in that format")
    for path in files:
        try:
            safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise UserError(f"{path}: damaged weights ({error}); fetch them again") from error
    return files


def read_tensors(files: list[Path]) -> dict[str, np.ndarray]:
    shards = map(safetensors.numpy.load_file, files)
    return {name: tensor for shard in shards for name, tensor in shard.items()}
