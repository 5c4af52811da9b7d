"""What accelerators run, on the CPU for its values: training, the dense search and its cache."""

import dataclasses
import re

import jax
import numpy as np
import pytest
import torch
from references import from_torch, torch_gpt2, torch_log_probs, vocabulary
from runs import tiny

from coins_jax import layouts, methods
from coins_jax.core.nn import cudnn
from coins_jax.core.nn.attention import attention
from coins_jax.core.nn.layers import Dropout
from coins_jax.core.parallel import accelerators, mesh
from coins_jax.decoding import generate, workloads
from coins_jax.decoding.completion import searches
from coins_jax.gpt2 import GPT2Config
from coins_jax.layouts import Limits, unpad
from coins_jax.packing import Pair
from coins_jax.recursion import Stepper
from coins_jax.training import LanguageLoss, pack_for_scoring

RNG = np.random.default_rng(0)
# With the new tokens, the longest crosses from one chunk of the cache into the next.
PROMPTS = [RNG.integers(1, 250, size) for size in (1, 17, 33, 120)]


@pytest.fixture
def fused(monkeypatch):
    """cuDNN's part is played by JAX's reference for the same call."""
    reference, calls = jax.nn.dot_product_attention, []

    def stand_in(*parts, implementation, **options):
        calls.append(implementation)
        return reference(*(part.astype("float32") for part in parts), **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(cudnn, "is_offered", lambda dtype, _: dtype == "bfloat16")
    cudnn._agrees.cache_clear()
    yield calls
    cudnn._agrees.cache_clear()


def test_bfloat16_training_has_pytorchs_gradients():
    reference, ids = torch_gpt2(), PROMPTS[2]
    config, params = from_torch(reference, dtype="bfloat16")
    loss = reference(torch.tensor(ids[None]), labels=torch.tensor(ids[None])).loss
    loss.backward()
    want = config.from_tensors({n: p.grad.numpy() for n, p in reference.named_parameters()})
    want["token_table"][config.vocab_size :] = 0
    rows = pack_for_scoring([[Pair(ids[:1], ids[1:])]], config)
    with mesh.target("tpu"):
        step = jax.jit(jax.value_and_grad(lambda p: LanguageLoss(config)(p, rows, None).sum()))
        value, got = step(params)
    assert value == pytest.approx(loss.item(), rel=0.01)
    for mine, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.linalg.norm(mine - theirs) < 0.1 * np.linalg.norm(theirs)


def search(model, prompts):
    return generate(model, prompts, vocabulary().marks, limit=6, beam=3, rules=False)


def assert_scores_are_pytorchs(dtype, tolerance):
    reference = torch_gpt2()
    with mesh.target("gpu"):
        model = GPT2Config.for_decoding(*from_torch(reference, dtype=dtype))
        found = jax.jit(lambda *given: search(*given))(model, layouts.stack(PROMPTS, (5, 128)))
    for prompt, beams, scores in zip(PROMPTS, *jax.device_get(found), strict=False):
        for tokens, score in zip(map(unpad, beams), scores, strict=True):
            steps = [
                torch_log_probs(reference, [[*prompt, *tokens[:at]]])[0][token]
                for at, token in enumerate(tokens)
            ]
            assert score == pytest.approx(np.mean(steps), rel=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02)])
def test_the_dense_search_scores_each_beam_as_pytorch_does(dtype, tolerance):
    assert_scores_are_pytorchs(dtype, tolerance)


def test_so_does_the_search_in_cudnns_layout(fused):
    assert_scores_are_pytorchs("bfloat16", 0.02)
    assert fused.count("cudnn") > 2


def test_the_cache_is_neither_scattered_into_nor_transposed():
    with mesh.target("tpu"):
        model = GPT2Config.for_decoding(*from_torch(torch_gpt2(), dtype="bfloat16"))
        traced = jax.jit(lambda *given: search(*given)).trace(model, layouts.stack(PROMPTS))
    program = traced.lower(lowering_platforms=("tpu",)).as_text().splitlines()
    # Rows, heads, entries and the size of a head.
    uses = "\n".join(line for line in program if "tensor<4x4x256x8xbf16>" in line)
    operations = set(re.findall(r"stablehlo\.(\w+)", uses))
    assert operations <= {
        "broadcast_in_dim",
        "dynamic_slice",
        "dynamic_update_slice",
        "while",
        "return",
    }
    assert "dynamic_update_slice" in operations
    assert not re.search(r"\}\) : \(tensor<4x4x256x8xbf16>", uses)


def test_dropout_through_cudnn_drops_the_same_weights(fused):
    parts = [RNG.standard_normal((2, 8, 2, 8), np.float32) for _ in range(3)]
    mask, keys = np.tri(8, dtype=bool)[None].repeat(2, 0), jax.random.split(jax.random.key(0))

    def total(parts, dtype):
        return (attention(*parts, mask, dtype, Dropout(0.5, keys)) * parts[0]).sum()

    got, want = (jax.grad(total)(parts, dtype) for dtype in ("bfloat16", "float32"))
    assert fused[-1] == "cudnn"
    assert np.linalg.norm(np.subtract(got, want)) < 0.02 * np.linalg.norm(want)


def test_a_cudnn_that_disagrees_is_not_used(fused, monkeypatch):
    assert cudnn.serves("bfloat16", 16)
    right = cudnn.attention
    monkeypatch.setattr(cudnn, "attention", lambda q, k, v, m, e: right(q, k, v, m))
    assert not cudnn.serves("bfloat16", 8)


def test_cudnn_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(cudnn, "backend", lambda: "gpu")
    monkeypatch.setattr(
        jax, "local_devices", lambda: [type("H100", (), {"compute_capability": "9.0"})]
    )
    assert cudnn.is_offered("bfloat16", 64)
    monkeypatch.setenv("COINS_JAX_CUDNN", "0")
    assert not cudnn.is_offered("bfloat16", 64)


def test_the_decoding_batch_follows_the_model_and_the_memory():
    small = GPT2Config(50264, dtype="bfloat16")
    large = dataclasses.replace(small, layers=36, width=1280, heads=20, inner_width=5120)
    paper, sizes = searches(Stepper(vocabulary().marks, Limits(32, 128, 5, 0, 0)), 2, 120, 20), {}
    for name in ("v5e", "h100"):
        with mesh.imagining(chip := accelerators.CHIPS[name]):
            for config in (small, large):
                size = sizes[name, config] = workloads.Batches(config, 0).per_device(paper)
                # Two searches a story, each with keys and values for 5 beams of 129 steps.
                cache = size * 2 * 2 * 5 * 129 * config.layers * config.width * 2
                assert chip.memory / 20 < cache < chip.memory * 0.7
    assert sizes["v5e", large] < sizes["v5e", small] < sizes["h100", small]


@pytest.mark.parametrize(
    ("stage", "where", "setting"),
    [
        ("generation", "coins_jax.decoding.completion.recurse", "decode_batch_size"),
        ("joint", "coins_jax.core.training.trainer.Trainer.advance", "rows_per_device"),
    ],
)
def test_running_out_of_memory_names_the_setting(
    command, copy_of, monkeypatch, stage, where, setting
):
    def exhaust(*_, **__):
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate"
        )

    monkeypatch.setattr(where, exhaust)
    line = command(*tiny("coins", copy_of("coins"), f"--redo={stage}"), status=1)
    assert re.fullmatch(f"error: out of memory in .*; lower --config.{setting}.*", line)


def test_annotation_and_completion_use_every_device(tiny_run):
    method = methods.load(tiny_run("coins").workdir, dtype="float32")
    for model in (method.annotator.writer().model, *method.models):
        assert jax.tree.leaves(model)[0].sharding.device_set == set(jax.local_devices())
    assert method.batch_size() == workloads.ON_A_CPU * jax.local_device_count()
