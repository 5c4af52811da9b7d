"""Files of a pretrained model, from the Hugging Face hub or a folder."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from coins_jax.core import files
from coins_jax.core.errors import UserError

Config = TypeVar("Config")
Vocabulary = TypeVar("Vocabulary")


@dataclasses.dataclass(frozen=True)
class Pretrained(Generic[Config, Vocabulary]):
    """A model's shape and tokenizer. Its weights are fetched only when they are wanted."""

    model: str
    config: Config
    vocabulary: Vocabulary
    small_files: list[Path]
    convert: Callable[[dict[str, np.ndarray], Config], dict[str, Any]]

    def params(self) -> dict[str, Any]:
        shards = map(safetensors.numpy.load_file, weight_files(self.model))
        return self.convert({name: t for shard in shards for name, t in shard.items()}, self.config)

    def hash(self) -> str:
        return files.hash_files([*self.small_files, *weight_files(self.model)])


def find_file(model: str, name: str) -> Path | None:
    """The local path of one of the model's files, downloaded if need be; None if it has none."""
    if (folder := epath.Path(model).expanduser()).is_dir():
        return files.local(folder / name) if (folder / name).is_file() else None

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
        paths = [whole]
    elif index := find_file(model, "model.safetensors.index.json"):
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        paths = [require_file(model, shard) for shard in sorted(shards)]
    else:
        raise UserError(f"model={model} has no model.safetensors; save it again in that format")
    for path in paths:
        try:
            safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise UserError(f"{path}: damaged weights ({error}); fetch them again") from error
    return paths
