"""A published BERT or RoBERTa: its shape, its tokenizer, and its weights under our names."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from coins_jax.core.errors import UserError
from coins_jax.core.nn import adapters, hub_names, pretrained
from coins_jax.core.nn.hub_names import Link
from erec_jax.inputs.vocabulary import Vocabulary
from erec_jax.models.bert import BertConfig

# Options of Hugging Face's BERT that Google's checkpoints leave at these values.
STANDARD = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "tie_word_embeddings": True,
}
SHAPE = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "inner_width": "intermediate_size",
    "window": "max_position_embeddings",
    "segments": "type_vocab_size",
    "epsilon": "layer_norm_eps",
}
# What transformers takes for a key that config.json lacks.
DEFAULTS = {
    "vocab_size": 30522,
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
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
# Parts of tensors' names, and what BERT calls them now. The first two are TensorFlow's.
SYNONYMS = {
    ".gamma": ".weight",
    ".beta": ".bias",
    "lm_head.bias": "cls.predictions.bias",
    "lm_head.dense": HEADS["masked_words.dense"],
    "lm_head.layer_norm": HEADS["masked_words.norm"],
}
POSITIONS = "embeddings.position_embeddings.weight"


class Family(NamedTuple):
    class_prefix: str
    pad_token_id: int
    # The row of the position table at which a text starts.
    first_position: int


FAMILIES = {"bert": Family("Bert", 0, 0), "roberta": Family("Roberta", 1, 2)}


def find(model: str) -> pretrained.Pretrained[BertConfig, Vocabulary]:
    """The model with this hub name or in this folder."""
    config_file, published = pretrained.read_config(model, FAMILIES)
    pretrained.require_standard(published, STANDARD)
    family = published["model_type"]
    text_files = pretrained.tokenizer_files(model, byte_level=family == "roberta")
    vocabulary, published = Vocabulary.load(*text_files), DEFAULTS | published
    published["max_position_embeddings"] -= FAMILIES[family].first_position
    config = BertConfig(**{ours: published[name] for ours, name in SHAPE.items()}, family=family)
    pretrained.require_rows(model, vocabulary.size - 1, config.vocab_size)
    if config.segments <= vocabulary.second_segment:
        raise UserError(f"model={model} has no second segment; name a BERT that reads text pairs")
    return pretrained.Pretrained(
        model,
        config,
        vocabulary,
        [config_file, *text_files],
        functools.partial(convert, config=config),
    )


def published_config(config: BertConfig) -> dict[str, Any]:
    family = FAMILIES[config.family]
    return {
        "architectures": [f"{family.class_prefix}ForMultipleChoice"],
        "model_type": config.family,
        "pad_token_id": family.pad_token_id,
        **STANDARD,
        **{name: getattr(config, ours) for ours, name in SHAPE.items()},
        "max_position_embeddings": config.window + family.first_position,
        **{f"{part}_dropout_prob": config.dropout for part in ("attention_probs", "hidden")},
    }


def _links(config: BertConfig) -> Iterator[Link]:
    for ours, theirs in TABLES.items():
        yield Link(f"encoder.{ours}", [f"embeddings.{theirs}_embeddings.weight"])
    modules = {"encoder.norm": "embeddings.LayerNorm"} | HEADS
    for layer in range(config.layers):
        for ours, theirs in LAYER.items():
            modules[f"encoder.layers.{layer}.{ours}"] = f"encoder.layer.{layer}.{theirs}"
    for ours, theirs in modules.items():
        yield from (
            hub_names.norm(ours, theirs)
            if ours.endswith("norm")
            else hub_names.linear(ours, theirs)
        )
    yield Link("bias", ["cls.predictions.bias"])


def convert(tensors: dict[str, np.ndarray], config: BertConfig) -> dict[str, Any]:
    """Parameters from PyTorch's tensors, with such heads as those have."""
    tensors = {name.removeprefix(f"{config.family}."): tensor for name, tensor in tensors.items()}
    for old, new in SYNONYMS.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}

    def is_expected(link: Link) -> bool:
        return link.theirs[0] in tensors or not link.theirs[0].startswith(("cls.", "pooler."))

    params = hub_names.from_tensors(tensors, filter(is_expected, _links(config)))
    params["encoder"]["position_table"] = params["encoder"]["position_table"][-config.window :]
    return params


def to_tensors(params: dict[str, Any], config: BertConfig) -> dict[str, np.ndarray]:
    """A Chooser without events as the tensors of PyTorch's model for multiple choice."""
    tensors = hub_names.to_tensors(adapters.merged(params), _links(config))
    tensors[POSITIONS] = np.pad(
        tensors[POSITIONS], [(FAMILIES[config.family].first_position, 0), (0, 0)]
    )
    scorer = hub_names.to_tensors(params, hub_names.linear("score", "classifier"))
    return {f"{config.family}.{name}": tensor for name, tensor in tensors.items()} | scorer
