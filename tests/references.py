"""Independent references: small PyTorch GPT-2s and a beam search in plain Python."""

import functools
import json
import math

import torch
import transformers

from coins_jax.gpt2 import GPT2Config
from coins_jax.inputs.vocabulary import Vocabulary

# The models are too small to gain from threads, which only spin.
torch.set_num_threads(1)

TEXTS = ["Ann baked a cake.", "It smelled good.", "Bo ran home.", "Someone_A eats >Causes> joy"]


@functools.cache
def vocabulary():
    return Vocabulary.learn(TEXTS * 2, 300)


def torch_gpt2(seed=0, vocab_size=None, scale=0.2):
    """With weights large enough to expose a wrong GELU."""
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=vocab_size or vocabulary().size,
        n_layer=2,
        n_embd=32,
        n_head=4,
        initializer_range=scale,
        bos_token_id=0,
        eos_token_id=0,
    )
    return with_random_vectors(transformers.GPT2LMHeadModel(config).eval())


def with_random_vectors(model):
    """Biases of zero and scales of one would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


_LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
_STRETCHED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Between them they have every option that the families support.
FAMILIES = {
    "gpt2": {"n_embd": 32, "n_head": 4},
    "llama": _LLAMA
    | {
        "num_key_value_heads": 2,
        "head_dim": 12,
        "attention_bias": True,
        "tie_word_embeddings": True,
    }
    | {
        "rope_parameters": _STRETCHED
        | {"rope_theta": 500.0, "original_max_position_embeddings": 32}
    },
    "qwen2": _LLAMA | {"num_key_value_heads": 1, "tie_word_embeddings": False},
}


def saved_backbone(family, folder):
    """A small model as transformers saves one, without our added tokens."""
    torch.manual_seed(0)
    shape = {"vocab_size": vocabulary().size - 7, "num_hidden_layers": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(
        family, **shape, **FAMILIES[family], bos_token_id=0, eos_token_id=0
    )
    with_random_vectors(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(
        folder
    )
    described = json.loads(vocabulary().tokenizer.to_str())
    described["added_tokens"] = described["added_tokens"][:1]
    (folder / "tokenizer.json").write_text(json.dumps(described))
    return str(folder)


def from_torch(model, **options):
    config = GPT2Config(
        model.config.vocab_size, 2, 32, 4, 128, added=vocabulary().marks.added, **options
    )
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    return config, config.from_tensors(tensors)


@torch.no_grad()
def torch_log_probs(model, sequences):
    logits = model(torch.tensor(sequences), use_cache=False).logits
    return logits[:, -1].log_softmax(-1).tolist()


def plain_beam_search(log_probs, *, end, width, limit, banned=()):
    """The best (score, tokens). It never stops early; `log_probs` maps prefixes to lists."""
    live, finished = [(0.0, [])], []
    for position in range(limit + 1):
        extensions = [
            (total + value, [*tokens, token])
            for (total, tokens), values in zip(live, log_probs([t for _, t in live]), strict=True)
            for token, value in enumerate(values)
            if token not in banned and value > -math.inf
            if (position > 0 if token == end else position < limit)
        ]
        best = sorted(extensions, reverse=True)[: 2 * width if width > 1 else 1]
        finished += [(total / len(tokens), tokens) for total, tokens in best if tokens[-1] == end]
        if not (live := [entry for entry in best if entry[1][-1] != end][:width]):
            break
    return max(finished)
