"""GPT-2 checkpoints in Hugging Face's layout, with room made for the added tokens."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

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
NORMS = {"attention_norm": "ln_1", "mlp_norm": "ln_2"}
LINEARS = {
    "attention_in": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
}


class Pretrained(NamedTuple):
    config: GPT2Config
    vocabulary: Vocabulary
    weight_files: list[Path]
    files: list[Path]

    def params(self) -> dict[str, Any]:
        return convert(weights.read_tensors(self.weight_files), self.config)


def find(model: str) -> Pretrained:
    """The GPT-2 with this hub name or in this folder. Its weights are fetched, not yet read."""
    config_file, published = weights.read_config(model, "GPT-2", STANDARD)
    if tokenizer := weights.find_file(model, "tokenizer.json"):
        text_files = [tokenizer]
    else:
        text_files = [weights.require_file(model, name) for name in ("vocab.json", "merges.txt")]
    vocabulary = Vocabulary.load(*text_files)
    weights.require_rows(model, min(vocabulary.marks.added) - 1, published["vocab_size"])
    config = GPT2Config(
        vocab_size=vocabulary.size,
        layers=published["n_layer"],
        width=published["n_embd"],
        heads=published["n_head"],
        inner_width=published.get("n_inner") or 4 * published["n_embd"],
        window=published["n_positions"],
        epsilon=published["layer_norm_epsilon"],
    )
    weight_files = weights.weight_files(model)
    return Pretrained(config, vocabulary, weight_files, [config_file, *text_files, *weight_files])


def convert(tensors: dict[str, np.ndarray], config: GPT2Config) -> dict[str, Any]:
    """Parameters from PyTorch's tensors. Tokens beyond their table start at its mean."""
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}

    def read(name: str) -> np.ndarray:
        if name not in tensors:
            raise UserError(f"the model's weights lack {name}; name a complete GPT-2 checkpoint")
        return tensors[name].astype(np.float32, copy=False)

    def module(name: str, weight: str) -> dict[str, np.ndarray]:
        return {weight: read(f"{name}.weight"), "bias": read(f"{name}.bias")}

    def block(layer: int) -> dict[str, Any]:
        norms = {ours: module(f"h.{layer}.{name}", "scale") for ours, name in NORMS.items()}
        linears = {ours: module(f"h.{layer}.{name}", "kernel") for ours, name in LINEARS.items()}
        return norms | linears

    table = read("wte.weight")[: config.vocab_size]
    added = np.tile(table.mean(0), (config.table_rows - len(table), 1))
    return {
        "token_table": np.concatenate([table, added]),
        "position_table": read("wpe.weight"),
        "blocks": {layer: block(layer) for layer in range(config.layers)},
        "final_norm": module("ln_f", "scale"),
    }
