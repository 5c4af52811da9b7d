"""GPT-2 checkpoints in Hugging Face's layout, in and out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from flax import traverse_util

from coins_jax.core import weights
from coins_jax.core.errors import UserError
from coins_jax.gpt2 import GPT2Config
from coins_jax.vocabulary import Vocabulary

# Options of Hugging Face's GPT-2 that every published size leaves at these values.
STANDARD = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
SHAPE = {
    "layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "inner_width": "n_inner",
    "window": "n_positions",
    "epsilon": "layer_norm_epsilon",
}
BLOCK = {
    "attention_norm": "ln_1",
    "mlp_norm": "ln_2",
    "attention_in": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
}


def find(model: str) -> weights.Pretrained[GPT2Config, Vocabulary]:
    """The GPT-2 with this hub name or in this folder."""
    config_file, published = weights.read_config(model, "GPT-2", STANDARD)
    if tokenizer := weights.find_file(model, "tokenizer.json"):
        text_files = [tokenizer]
    else:
        text_files = [weights.require_file(model, name) for name in ("vocab.json", "merges.txt")]
    vocabulary = Vocabulary.load(*text_files)
    weights.require_rows(model, min(vocabulary.marks.added) - 1, published["vocab_size"])
    published["n_inner"] = published.get("n_inner") or 4 * published["n_embd"]
    config = GPT2Config(vocabulary.size, **{ours: published[name] for ours, name in SHAPE.items()})
    return weights.Pretrained(model, config, vocabulary, [config_file, *text_files], convert)


def published_config(config: GPT2Config) -> dict[str, Any]:
    return {
        "architectures": ["GPT2LMHeadModel"],
        **STANDARD,
        "vocab_size": config.vocab_size,
        **{name: getattr(config, ours) for ours, name in SHAPE.items()},
        **{f"{part}_pdrop": config.dropout for part in ("attn", "embd", "resid")},
    }


def _names(config: GPT2Config) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """Each parameter's path here, and its name in PyTorch."""
    yield ("token_table",), "wte.weight"
    yield ("position_table",), "wpe.weight"
    modules: dict[tuple[str | int, ...], str] = {("final_norm",): "ln_f"}
    for layer in range(config.layers):
        modules |= {("blocks", layer, ours): f"h.{layer}.{name}" for ours, name in BLOCK.items()}
    for path, name in modules.items():
        yield (*path, "scale" if "ln_" in name else "kernel"), f"{name}.weight"
        yield (*path, "bias"), f"{name}.bias"


def convert(tensors: dict[str, np.ndarray], config: GPT2Config) -> dict[str, Any]:
    """Parameters from PyTorch's tensors. Tokens beyond their table start at its mean."""
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    params = {}
    for path, name in _names(config):
        if name not in tensors:
            raise UserError(f"the model's weights lack {name}; name a complete GPT-2 checkpoint")
        params[path] = tensors[name].astype(np.float32, copy=False)
    table = params["token_table",][: config.vocab_size]
    added = np.tile(table.mean(0), (config.table_rows - len(table), 1))
    return traverse_util.unflatten_dict(params | {("token_table",): np.concatenate([table, added])})


def to_tensors(params: dict[str, Any], config: GPT2Config) -> dict[str, np.ndarray]:
    """The inverse of `convert`, less the rows that only pad the table."""
    table = params["token_table"][: config.vocab_size]
    flat = traverse_util.flatten_dict(params | {"token_table": table})
    return {f"transformer.{name}": flat[path] for path, name in _names(config)}
