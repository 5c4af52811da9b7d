"""Finds a backbone of any family: published, stored with a run, or small and random."""

import dataclasses
import functools
import pkgutil
from collections.abc import Mapping
from typing import Any

from coins_jax.core.errors import UserError
from coins_jax.core.nn import pretrained
from coins_jax.inputs.vocabulary import Vocabulary
from coins_jax.models import FAMILIES
from coins_jax.models.backbone import BackboneConfig


def _family(name: str) -> type[BackboneConfig]:
    return pkgutil.resolve_name(FAMILIES[name])


def find(model: str) -> pretrained.Pretrained[BackboneConfig, Vocabulary]:
    """The model with this hub name or in this folder, with room for the added tokens."""
    config_file, published = pretrained.read_config(model, FAMILIES)
    try:
        config = _family(published["model_type"]).from_hub(published)
    except KeyError as error:
        raise UserError(f"{config_file} lacks {error}; save the model again") from error
    text_files = pretrained.tokenizer_files(model, byte_level=True)
    vocabulary = Vocabulary.load(*text_files)
    pretrained.require_rows(model, min(vocabulary.marks.added) - 1, config.vocab_size)
    config = dataclasses.replace(config, vocab_size=vocabulary.size, added=vocabulary.marks.added)
    convert = functools.partial(config.from_tensors, known=vocabulary.published_size)
    return pretrained.Pretrained(model, config, vocabulary, [config_file, *text_files], convert)


def stored_config(values: Mapping[str, Any]) -> BackboneConfig:
    """From the `architecture` of a run's config.json."""
    hashable = {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
    return _family(values["family"])(**hashable)  # type: ignore[arg-type]


def tiny_config(vocab_size: int) -> BackboneConfig:
    return _family("gpt2")(vocab_size, layers=2, width=64, heads=2, inner_width=256)


def published_config(config: BackboneConfig) -> dict[str, Any]:
    """The content of a config.json for transformers."""
    return {"architectures": [config.hub_class], "model_type": config.family} | config.to_hub()
