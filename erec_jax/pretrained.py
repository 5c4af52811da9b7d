"""A published BERT: its shape, its tokenizer, and its weights under this project's names."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from coins_jax.core import weights
from coins_jax.core.errors import UserError
from coins_jax.core.files import read_json
from erec_jax.bert import BertConfig
from erec_jax.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# Options of Hugging Face's BERT that Google's checkpoints leave at these values.
STANDARD = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "tie_word_embeddings": True,
}
TABLES = {"token_table": "word", "position_table": "position", "segment_table": "token_type"}
LAYER = {
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention.out": "attention.output.dense",
    "attention.norm": "attention.output.LayerNorm",
    "mlp_in": "intermediate.dense",
    "mlp_out": "output.dense",
    "norm": "output.LayerNorm",
}
# A checkpoint may lack these.
HEADS = {
    "encoder.pooler": "pooler.dense",
    "next_sentence": "cls.seq_relationship",
    "masked_words.dense": "cls.predictions.transform.dense",
    "masked_words.norm": "cls.predictions.transform.LayerNorm",
}


class Pretrained(NamedTuple):
    config: BertConfig
    vocabulary: Vocabulary
    weight_files: list[Path]
    files: list[Path]

    def params(self) -> dict[str, Any]:
        return convert(weights.read_tensors(self.weight_files), self.config)


def find(model: str) -> Pretrained:
    """The BERT with this hub name or in this folder. Its weights are fetched, not yet read."""
    config_file, published = weights.read_config(model, "BERT", STANDARD)
    if tokenizer := weights.find_file(model, "tokenizer.json"):
        text_files, vocabulary = [tokenizer], Vocabulary.load(tokenizer)
    else:
        text_files = [weights.require_file(model, "vocab.txt")]
        text_files += filter(None, [weights.find_file(model, "tokenizer_config.json")])
        vocabulary = Vocabulary.load(text_files[0], *map(read_json, text_files[1:]))
    config = BertConfig(
        vocab_size=published["vocab_size"],
        layers=published["num_hidden_layers"],
        width=published["hidden_size"],
        heads=published["num_attention_heads"],
        inner_width=published["intermediate_size"],
        window=published["max_position_embeddings"],
        segments=published.get("type_vocab_size", 2),
        epsilon=published.get("layer_norm_eps", 1e-12),
    )
    weights.require_rows(model, vocabulary.size - 1, config.vocab_size)
    if config.segments < 2:
        raise UserError(f"model={model} has no second segment; name a BERT that reads text pairs")
    weight_files = weights.weight_files(model)
    return Pretrained(config, vocabulary, weight_files, [config_file, *text_files, *weight_files])


def _names(config: BertConfig) -> Iterator[tuple[str, str]]:
    """Each parameter's name here, and in PyTorch."""
    for ours, theirs in TABLES.items():
        yield f"encoder.{ours}", f"embeddings.{theirs}_embeddings.weight"
    modules = {"encoder.norm": "embeddings.LayerNorm"} | HEADS
    for layer in range(config.layers):
        for ours, theirs in LAYER.items():
            modules[f"encoder.layers.{layer}.{ours}"] = f"encoder.layer.{layer}.{theirs}"
    for ours, theirs in modules.items():
        yield f"{ours}.{'scale' if ours.endswith('norm') else 'kernel'}", f"{theirs}.weight"
        yield f"{ours}.bias", f"{theirs}.bias"
    yield "bias", "cls.predictions.bias"


def convert(tensors: dict[str, np.ndarray], config: BertConfig) -> dict[str, Any]:
    """Parameters from PyTorch's tensors, with such heads as those have."""
    tensors = {
        # Google's own checkpoints keep TensorFlow's names for LayerNorm.
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
        for name, tensor in tensors.items()
    }
    params = {}
    for ours, theirs in _names(config):
        if theirs in tensors:
            tensor = tensors[theirs].astype(np.float32, copy=False)
            path = tuple(int(part) if part.isdigit() else part for part in ours.split("."))
            params[path] = tensor.T if ours.endswith("kernel") else tensor
        elif theirs.startswith(("cls.", "pooler.")):
            logger.info("The checkpoint has no %s; it starts anew.", theirs)
        else:
            raise UserError(f"the model's weights lack {theirs}; name a complete BERT checkpoint")
    return traverse_util.unflatten_dict(params)
