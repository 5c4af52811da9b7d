"""This project's parameters inside PyTorch's models, and what PyTorch's rows share."""

import functools
import timeit
from collections.abc import Callable, Sequence

import numpy as np
import torch
import transformers
from inputs import DEVICE
from jaxtyping import PyTree

from coins_jax import layouts
from coins_jax.models import pretrained
from coins_jax.models.backbone import BackboneConfig
from coins_jax.models.peft import to_peft


def merged_model(config: BackboneConfig, params: PyTree) -> torch.nn.Module:
    published = transformers.AutoConfig.for_model(**pretrained.published_config(config))
    model = transformers.AutoModelForCausalLM.from_config(published, dtype=torch.float32)
    prefix, tensors = config.hub_prefix, config.to_tensors(params)
    model.base_model.load_state_dict(
        {name.removeprefix(prefix): torch.tensor(array) for name, array in tensors.items()}
    )
    return model.to(DEVICE)


def torch_model(config: BackboneConfig, params: PyTree) -> torch.nn.Module:
    """With a rank, `params` are the base, and PEFT puts new adapters of that rank on it."""
    model = merged_model(config, params)
    if config.rank:
        import peft

        options, _ = to_peft(config, params, {"model": "base"})
        model = peft.inject_adapter_in_model(peft.LoraConfig(**options), model)
    return model.to(DEVICE)


@functools.cache
def dtypes() -> list[torch.dtype]:
    """Emulated bfloat16 can be a hundred times slower than float32; it then sits out."""

    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.ones(512, 512, dtype=dtype, device=DEVICE)
        return min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1))

    if DEVICE == "cuda":
        return [torch.bfloat16]
    is_usable = seconds(torch.bfloat16) < 2 * seconds(torch.float32)
    return [torch.float32, torch.bfloat16][: 1 + is_usable]


def precision(dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16)


def compiled(function: Callable) -> Callable:
    return torch.compile(function, dynamic=True) if DEVICE == "cuda" else function


def on_device(array: np.ndarray) -> torch.Tensor:
    """Without waiting for the work that a GPU has queued."""
    tensor = torch.tensor(array, dtype=torch.long)
    return tensor.pin_memory().to(DEVICE, non_blocking=True) if DEVICE == "cuda" else tensor


def padded(sequences: Sequence[np.ndarray], side: str = "right") -> torch.Tensor:
    order = 1 if side == "right" else -1
    return on_device(layouts.stack([each[::order] for each in sequences])[:, ::order].copy())
