"""Files of a pretrained model, from the Hugging Face hub or a folder."""

import dataclasses
import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from coins_jax.core.errors import UserError
from coins_jax.core.io import files


@dataclasses.dataclass(frozen=True)
class Pretrained[Config, Vocabulary]:
    """A model's shape and tokenizer. Its weights are fetched only when they are wanted."""

    model: str
    config: Config
    vocabulary: Vocabulary
    # config.json first.
    small_files: list[Path]
    convert: Callable[[dict[str, np.ndarray]], dict[str, Any]]

    def params(self) -> dict[str, Any]:
        # JAX has taught NumPy bfloat16, in which many checkpoints are stored.
        shards = map(safetensors.numpy.load_file, weight_files(self.model))
        return self.convert({name: t for shard in shards for name, t in shard.items()})

    def hash(self) -> str:
        return files.hash_files([*self.small_files, *weight_files(self.model)])

    @property
    def reference(self) -> dict[str, str]:
        """Names exactly these weights: by their commit on the hub, or by a folder's hash."""
        if files.named(self.model).is_dir():
            return {"model": str(files.real(self.model)), "hash": self.hash()}
        # The hub's cache keeps a file in a folder named after its commit.
        return {"model": self.model.partition("@")[0], "revision": self.small_files[0].parent.name}


def is_on_hub(reference: Mapping[str, str]) -> bool:
    return "revision" in reference


def pinned(reference: Mapping[str, str]) -> str:
    """The value of `model` that finds these weights again."""
    return ("{model}@{revision}" if is_on_hub(reference) else "{model}").format(**reference)


def find_file(model: str, *names: str) -> Path | None:
    """The local path of the first of these files that the model has, downloaded if need be."""
    if (folder := files.named(model)).is_dir():
        found = (folder / name for name in names if (folder / name).is_file())
        return next(map(files.local, found), None)

    import huggingface_hub as hub

    (repository, _, revision), failure = model.partition("@"), None
    for name in names:
        try:
            return Path(hub.hf_hub_download(repository, name, revision=revision or None))
        except hub.errors.RemoteEntryNotFoundError:
            pass
        except hub.errors.LocalEntryNotFoundError as error:
            # Offline, a later name may be in the cache, which also knows of some files that the
            # hub lacks.
            if not hub.try_to_load_from_cache(repository, name, revision=revision or None):
                failure = error
        except (OSError, ValueError) as error:
            raise _not_served(model, error) from error
    if failure:
        raise _not_served(model, failure) from failure
    return None


def _not_served(model: str, error: Exception) -> UserError:
    return UserError(
        f"model={model} is not a folder, and the Hugging Face hub did not serve it "
        f"({type(error).__name__}); check the name and the network, or name a local folder"
    )


def tokenizer_files(model: str, *, byte_level: bool) -> list[Path]:
    """tokenizer.json, or else vocab.json and merges.txt, or else vocab.txt and its options."""
    first = require_file(model, "tokenizer.json", "vocab.json" if byte_level else "vocab.txt")
    if first.name == "tokenizer.json":
        return [first]
    if byte_level:
        return [first, require_file(model, "merges.txt")]
    return [first, *filter(None, [find_file(model, "tokenizer_config.json")])]


def require_file(model: str, *names: str) -> Path:
    if path := find_file(model, *names):
        return path
    raise UserError(f"model={model} has no {names[-1]}; name a model saved by `save_pretrained`")


def read_config(model: str, families: Collection[str]) -> tuple[Path, dict[str, Any]]:
    """The model's config.json and its content. The first of `families` is the default type."""
    path = require_file(model, "config.json")
    try:
        published = {"model_type": next(iter(families))} | json.loads(path.read_bytes())
    except (ValueError, TypeError) as error:
        raise UserError(f"{path}: not a JSON object ({error}); fetch the model again") from error
    if published["model_type"] not in families:
        raise UserError(
            f"model={model} has model_type={published['model_type']}, which is not supported; "
            f"name a model of type {', '.join(families)}"
        )
    return path, published


def require_standard(published: Mapping[str, Any], standard: Mapping[str, Any]) -> None:
    """Refuses options that would change what the model computes, and that we do not have."""
    for option, value in standard.items():
        if published.get(option, value) != value:
            raise UserError(
                f"the model has {option}={published[option]}; name one that has {value}"
            )


def require_rows(model: str, last_id: int, rows: int) -> None:
    # On the device, an id past the table would be clamped without a word.
    if last_id >= rows:
        raise UserError(
            f"model={model}: the tokenizer has id {last_id} but the embedding table only {rows} "
            "rows; use the tokenizer that the model was trained with"
        )


def weight_files(model: str) -> list[Path]:
    """The safetensors files. Pickled checkpoints are never opened."""
    if not (found := find_file(model, "model.safetensors", "model.safetensors.index.json")):
        raise UserError(f"model={model} has no model.safetensors; save it again in that format")
    paths = [found]
    if found.suffix == ".json":
        shards = set(files.read_json(found)["weight_map"].values())
        paths = [require_file(model, shard) for shard in sorted(shards)]
    for path in paths:
        try:
            safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            raise UserError(f"{path}: damaged weights ({error}); fetch them again") from error
    return paths
