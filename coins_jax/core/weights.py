"""Files of a pretrained model, from the Hugging Face hub or a folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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


def read_config(
    model: str, family: str, standard: Mapping[str, Any]
) -> tuple[Path, dict[str, Any]]:
    """The model's config.json and its content, whose options must have their `standard` value."""
    path = require_file(model, "config.json")
    try:
        published = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: not JSON ({error}); fetch the model again") from error
    for option, value in standard.items():
        if published.get(option, value) != value:
            raise UserError(
                f"model={model} has {option}={published[option]}; "
                f"name a {family}, which has {value}"
            )
    return path, published


def require_rows(model: str, last_id: int, rows: int) -> None:
    # On the device, an id past the table would be clamped without a word.
    if last_id >= rows:
        raise UserError(
            f"model={model}: the tokenizer has id {last_id} but the embedding table only {rows} "
            "rows; use the tokenizer that the model was trained with"
        )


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
