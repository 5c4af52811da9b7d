"""The networks, and the families of backbones by the hub's `model_type`."""

FAMILIES = {
    "gpt2": "coins_jax.gpt2:GPT2Config",
    "llama": "coins_jax.models.llama:LlamaConfig",
    "qwen2": "coins_jax.models.llama:Qwen2Config",
}
