"""A backbone's adapters in the layout of Hugging Face's PEFT."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from coins_jax.core.nn import adapters
from coins_jax.core.nn.parameters import Params
from coins_jax.models.backbone import BackboneConfig


def to_peft(
    config: BackboneConfig, params: Params, base: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The content of adapter_config.json, and the tensors."""
    flat, added = flatten_dict(jax.device_get(params)), list(config.added)
    tensors, targets, tables, is_transposed = {}, set(), {}, True
    for link in config.links():
        layer = link.path[:-1]
        if link.ours in config.tables:
            module = link.theirs[0].removesuffix(".weight")
            rows = flat[link.path][added] + flat["added_rows", link.ours]
            tensors[f"{module}.token_adapter.trainable_tokens_delta"] = rows
            tables[module.rpartition(".")[2]] = added
        elif link.path[-1] == "kernel":
            is_transposed = link.transposed
            # Matrices that lie side by side here share their `down`.
            for name, up in link.split(flat[*layer, "up"]):
                module = name.removesuffix(".weight")
                tensors[f"{module}.lora_A.weight"] = flat[*layer, "down"].T
                tensors[f"{module}.lora_B.weight"] = up.T
                targets.add(module.rpartition(".")[2])
    options = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base["model"],
        "revision": base.get("revision"),
        "r": config.rank,
        "lora_alpha": adapters.SCALE * config.rank,
        "target_modules": sorted(targets),
        "fan_in_fan_out": not is_transposed,
        "trainable_token_indices": tables,
    }
    return options, {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
