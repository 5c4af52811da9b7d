"""Independent versions of EREC's parts: PyTorch's BERT, and the K-Encoder in NumPy."""

import dataclasses
import itertools

import jax
import numpy as np
import torch
import transformers
from scipy.special import erf, softmax

from erec_jax.inputs.sequences import Joined
from erec_jax.models import pretrained
from erec_jax.models.bert import BertConfig
from erec_jax.models.heads import Architecture

VOCAB, EVENT_WIDTH = 60, 8
PLAIN = BertConfig(VOCAB, layers=3, width=16, heads=2, inner_width=24, window=64, dropout=0)
WITH_EVENTS = dataclasses.replace(PLAIN, event_width=EVENT_WIDTH, links=True)
NO_TABLE = np.zeros((1, 0), np.float32)
TABLE = np.pad(np.random.default_rng(0).normal(size=(7, EVENT_WIDTH)), [(1, 0), (0, 0)]).astype("f")


def torch_bert(kind=transformers.BertForPreTraining, **options):
    """With weights large enough to expose a wrong GELU, and no bias or scale left at its start."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=VOCAB,
        num_hidden_layers=PLAIN.layers,
        hidden_size=PLAIN.width,
        num_attention_heads=PLAIN.heads,
        intermediate_size=PLAIN.inner_width,
        max_position_embeddings=PLAIN.window,
        pad_token_id=None,
        **options,
    )
    model = kind(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def converted(tensors):
    return pretrained.convert({name: t.detach().numpy() for name, t in tensors.items()}, PLAIN)


def start_from(reference, module, config):
    architecture = Architecture(module, config)
    params = architecture.start_from(converted(reference.state_dict()), seed=0)
    return architecture, params


def shaken(params):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda a: np.float32(a + 0.2 * rng.normal(size=a.shape)), params)


def random_sequence(rng, length, event_share=0.3):
    tokens = rng.integers(5, VOCAB, length)
    events = np.where(rng.random(length) < event_share, rng.integers(7, size=length), -1)
    events[0] = -1
    second_at = length // 2 + 1
    return Joined(tokens, (np.arange(length) >= second_at).astype(int), events, 0, second_at)


def as_torch(sequence):
    return {
        "input_ids": torch.tensor(sequence.tokens)[None].long(),
        "token_type_ids": torch.tensor(sequence.segments)[None].long(),
    }


def dense(p, x):
    return x @ p["kernel"] + p["bias"]


def norm(p, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-12) * p["scale"] + p["bias"]


def gelu(x):
    return x * (1 + erf(x / np.sqrt(2))) / 2


def attend(p, x, heads, keys):
    q, k, v = (np.split(dense(p[name], x), heads, axis=1) for name in ("query", "key", "value"))
    outputs = [
        softmax(np.where(keys, q[h] @ k[h].T / np.sqrt(q[h].shape[1]), -np.inf), axis=1) @ v[h]
        for h in range(heads)
    ]
    return norm(p["norm"], x + dense(p["out"], np.hstack(outputs)))


def numpy_encoder(params, sequence, config=WITH_EVENTS):
    """One unpacked sequence in float64, with an event state at every position."""
    p = jax.tree.map(np.float64, params)
    x = p["token_table"][sequence.tokens] + p["segment_table"][sequence.segments]
    x = norm(p["norm"], x + p["position_table"][: len(x)])
    m = sequence.events >= 0
    e = np.where(m[:, None], TABLE[sequence.events + 1], 0)
    sides = (e[m & (sequence.segments == side)] for side in (0, 1))
    cosines = [cause @ effect for cause, effect in itertools.product(*sides)]
    links = np.array([np.mean(cosines), max(cosines), 1] if cosines else [0, 0, 0])
    m[0] = True
    for number, layer in p["layers"].items():
        a = attend(layer["attention"], x, config.heads, True)
        if number < config.text_layers:
            h = gelu(dense(layer["mlp_in"], a))
        else:
            fusion = layer["fusion"]
            if number > config.text_layers:
                e = attend(fusion["attention"], e, 4, m)
            e = m[:, None] * e
            h = gelu(dense(layer["mlp_in"], a) + dense(fusion, e) + links @ fusion["link_weights"])
            if number < config.layers - 1:
                e = norm(fusion["norm"], e + dense(fusion["out"], h))
        x = norm(layer["norm"], a + dense(layer["mlp_out"], h))
    return x
