"""Every family of backbones, in full and under adapters, against PyTorch."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from references import FAMILIES, plain_beam_search, saved_backbone, torch_log_probs
from tokenizers import Tokenizer, models, normalizers

from coins_jax import layouts
from coins_jax.core.errors import UserError
from coins_jax.core.nn import parameters
from coins_jax.core.parallel import mesh
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.text.sentences import clean
from coins_jax.core.training.trainer import Trainer
from coins_jax.core.workflow.selfcheck import large_random_params
from coins_jax.inputs.vocabulary import Vocabulary
from coins_jax.models import pretrained
from coins_jax.packing import Pair
from coins_jax.recursion import write
from coins_jax.settings import StoryTraining
from coins_jax.training import Boosts, LanguageLoss, language_task, pack_for_scoring

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module", params=FAMILIES)
def found(request, tmp_path_factory):
    return pretrained.find(saved_backbone(request.param, tmp_path_factory.mktemp("model")))


def each_family(name, **quick):
    """Every family with every value. Only the `quick` pairs are run by default."""
    cases = [
        pytest.param(family, value, marks=() if quick.get(family) == value else pytest.mark.slow)
        for family in FAMILIES
        for value in dict.fromkeys(quick.values())
    ]
    return pytest.mark.parametrize(("found", name), cases, indirect=["found"])


def in_pytorch(config, params):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**pretrained.published_config(config))
    )
    tensors = {name: torch.tensor(array) for name, array in config.to_tensors(params).items()}
    lacking, unknown = model.load_state_dict(tensors, strict=False)
    assert (lacking, unknown) == (["lm_head.weight"] * config.tied, [])
    return model.eval()


def adapted(found):
    config = dataclasses.replace(found.config, rank=2)
    trained = large_random_params(parameters.trainable(config.shapes))
    return config, parameters.overlay(found.params(), jax.tree.map(lambda a: a / 4, trained))


def tokens(found):
    return np.array([5, 9, found.vocabulary.marks.sos, 7, 200, found.vocabulary.marks.rule, 31])


@jax.jit
def logits(model, ids):
    causal = jnp.tri(len(ids), dtype=bool)
    return model.logits(model(ids[None], jnp.arange(len(ids))[None], causal[None]))[0]


def loss_and_gradients(config, params, ids, keys=None):
    rows, loss = pack_for_scoring([[Pair(ids[:1], ids[1:])]], config), LanguageLoss(config)
    return jax.jit(jax.value_and_grad(lambda p: loss(p, rows, keys).sum()))(params)


def assert_close(got, want, atol):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=atol), got, want)


def test_a_published_checkpoint_gives_pytorchs_logits(found):
    ids, reference = (
        np.arange(3, 43),
        transformers.AutoModelForCausalLM.from_pretrained(found.model),
    )
    want = reference(torch.tensor(ids[None])).logits[0].detach()
    got = logits(found.config.bind(found.params()), ids)
    assert_close(got[:, : want.shape[1]], want.numpy(), 1e-4)


def test_gradients_match_pytorch(found):
    config, params, ids = found.config, found.params(), tokens(found)
    reference = in_pytorch(config, params)
    loss = reference(torch.tensor(ids[None]), labels=torch.tensor(ids[None])).loss
    loss.backward()
    value, got = loss_and_gradients(config, params, ids)
    assert value == pytest.approx(loss.item(), abs=1e-5)
    want = {name: each.grad.numpy() for name, each in reference.named_parameters()}
    assert_close(config.to_tensors(got), want, 5e-5)


@each_family("backend", gpt2="cpu", llama="cpu", qwen2="tpu")
def test_cached_search_under_adapters_matches_the_merged_model_in_pytorch(found, backend):
    (config, params), marks, ids = adapted(found), found.vocabulary.marks, tokens(found)
    reference, prompts = in_pytorch(config, params), [np.resize(ids, 23), ids[:3]]
    with mesh.target(backend):
        model = config.for_decoding(params)
        got = write(model, layouts.stack(prompts), marks, limit=4, beam=3, rules=False)
    for prompt, written in zip(prompts, got, strict=True):
        _, want = plain_beam_search(
            lambda prefixes, p=prompt: torch_log_probs(reference, [[*p, *t] for t in prefixes]),
            **{"end": marks.end, "width": 3, "limit": 4, "banned": marks.added},
        )
        assert layouts.unpad(np.asarray(written)).tolist() == want[:-1]


@each_family("dtype", gpt2="float32", llama="bfloat16", qwen2="bfloat16")
def test_models_share_their_frozen_arrays_and_keep_their_own_adapters(found, dtype):
    (config, params), ids = adapted(found), tokens(found)
    config, shapes = dataclasses.replace(config, dtype=dtype), parameters.trainable(config.shapes)
    plain = config.for_decoding(parameters.overlay(params, config.random_params(0)))
    model = plain.with_adapters(jax.device_put(parameters.select(params, shapes)))
    assert model.blocks[0].mlp_in.kernel.get_value() is plain.blocks[0].mlp_in.kernel.get_value()
    for ours, theirs in ((model, (config, params)), (plain, (found.config, found.params()))):
        want = in_pytorch(*theirs)(torch.tensor(ids[None])).logits[0].softmax(-1).detach().numpy()
        got = jax.nn.softmax(logits(ours, ids))[:, : config.vocab_size]
        assert_close(got, want, 1e-5 if dtype == "float32" else 0.05)


@pytest.mark.parametrize("found", ["llama"], indirect=True)
def test_a_scan_over_layers_gives_the_same_loss_in_a_program_of_constant_size(found):
    def traced(layers):
        config = dataclasses.replace(found.config, layers=layers)
        rows = pack_for_scoring([[Pair(ids[:1], ids[1:])]], config)
        step = jax.jit(jax.grad(lambda p: LanguageLoss(config)(p, rows, None).sum()))
        return step.lower(config.shapes).compile().as_text().count(" dot(")

    config, ids = dataclasses.replace(found.config, layers=3, dropout=0.3), tokens(found)
    params, keys = large_random_params(config.shapes), jax.random.split(jax.random.key(0), 1)
    want = loss_and_gradients(config, params, ids, keys)
    with mesh.target("tpu"):
        assert_close(loss_and_gradients(config, params, ids, keys), want, 1e-3)
        assert 0 < traced(3) == traced(6)


@each_family("rank", llama=0, qwen2=2)
def test_sharding_changes_no_loss(found, rank):
    config, params = adapted(found) if rank else (found.config, found.params())
    items = [{"model": [[Pair(np.roll(tokens(found), n), np.arange(n, 9))]]} for n in range(4)]
    task = language_task(items, items, config, StoryTraining(2, 4, 1e-3, 0, 1), Boosts(), seed=0)

    def losses(devices):
        def base(shapes):
            frozen = parameters.frozen(shapes)
            return mesh.place(
                parameters.select(params, frozen), mesh.state_shardings(frozen, devices)
            )

        trainer = Trainer(task, {"model": config.shapes}, Hardware(devices), base)
        start = trainer.start({"model": parameters.select(params, trainer.shapes.params["model"])})
        state, first = trainer.advance(start, 0)
        specs = str([array.sharding.spec for array in jax.tree.leaves(state.optimizer)])
        assert ("tensor" in specs) == (devices.size > 1)
        return [float(each["model"]) for each in (first, trainer.advance(state, 1)[1])]

    want = losses(mesh.mesh_of(jax.devices()[:1]))
    np.testing.assert_allclose(losses(mesh.make_mesh(mesh.MeshShape(1, 2, 2))), want, 1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type=yarn"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
    ],
)
def test_options_that_would_change_the_result_are_refused(tmp_path, change, message):
    saved_backbone("llama", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | change
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v}))
    with pytest.raises(UserError, match=message):
        pretrained.find(str(tmp_path))


def test_a_sentencepiece_tokenizer_gets_no_second_space():
    ids = {piece: at for at, piece in enumerate(["</s>", "▁", "a", "b", "▁a", "▁b"])}
    tokenizer = Tokenizer(models.BPE(ids, [("▁", "a"), ("▁", "b")]))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    vocabulary = Vocabulary(tokenizer)
    assert (vocabulary.encode("a ba").tolist(), vocabulary.marks.end) == ([4, 5, 2], 0)


class TestSmolLM2:
    @pytest.fixture(scope="class")
    @classmethod
    def real(cls):
        return pretrained.find(SMOLLM2)

    def test_logits_match_pytorch(self, real):
        text = "Zoë's café sold 3.50 pies, didn't it?"
        ids = real.vocabulary.encode(text)
        assert ids.tolist() == transformers.AutoTokenizer.from_pretrained(SMOLLM2).encode(
            f" {text}"
        )
        reference = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
        want = reference(torch.tensor(ids[None]).long()).logits[0].detach().numpy()
        assert_close(logits(real.config.bind(real.params()), ids)[:, :49152], want, 1e-3)

    def test_its_revision_finds_it_again(self, real):
        pinned = pretrained.find("{model}@{revision}".format(**real.reference))
        assert len(real.reference["revision"]) == 40 and pinned.reference == real.reference

    @given(st.text("ab sd't.1_>(é\u4e2d\U0001f600[SEP]", min_size=1).map(clean).filter(bool))
    def test_word_by_word_gives_the_tokens_of_the_whole_text(self, real, text):
        whole = real.vocabulary.tokenizer.encode(f" {text}", add_special_tokens=False)
        assert real.vocabulary.encode(text).tolist() == whole.ids
