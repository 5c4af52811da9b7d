"""COINS's part of the self-check: cached beam search against the plain forward pass."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from coins_jax import layouts
from coins_jax.core.parallel import mesh
from coins_jax.core.workflow.selfcheck import EXACT, NARROW, Finding, large_random_params
from coins_jax.decoding import generate
from coins_jax.layouts import Markers, unpad
from coins_jax.models.backbone import Backbone
from coins_jax.models.pretrained import tiny_config
from coins_jax.packing import Pair, Shape, pack, target_nll


def findings() -> Iterator[Finding]:
    yield decoding("float32", EXACT)
    yield decoding("bfloat16", NARROW)


def decoding(dtype: str, limit: float) -> Finding:
    config = tiny_config(vocab_size=200)
    marks, rng = Markers(*range(192, 200)), np.random.default_rng(0)
    params, devices = large_random_params(config.shapes), jax.local_devices()
    prompts = [rng.integers(192, size=rng.integers(2, 40)) for _ in range(2 * len(devices) + 1)]

    def search(model: Backbone, prompts: jax.Array) -> tuple[jax.Array, jax.Array]:
        tokens, scores = generate(model, prompts, marks, limit=12, beam=3, rules=False)
        return tokens[:, 0], scores[:, 0]

    placed = mesh.place(params, mesh.replicated(mesh.mesh_of(devices)))
    model = dataclasses.replace(config, dtype=dtype).for_decoding(placed)
    on_all = jax.jit(mesh.on_each_device, static_argnums=0)
    tokens, scores = jax.device_get(on_all(search, model, layouts.stack(prompts)))
    nll, differences = jax.jit(target_nll), []
    for prompt, written, score in zip(prompts, tokens, scores, strict=True):
        rows = pack([[Pair(prompt, unpad(written))]], Shape(64, 16), config.vocab_size)
        loss = (np.asarray(nll(config.bind(params), rows)) * rows.weights).sum()
        differences.append(abs(score / loss + 1))
    name = f"{dtype} beam search on {len(devices)} local device(s) against a plain forward pass"
    return Finding(name, float(np.max(differences)), limit)
