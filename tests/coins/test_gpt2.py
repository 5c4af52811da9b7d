import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from references import from_torch, torch_gpt2, vocabulary
from tokenizers import Tokenizer

from coins_jax import gpt2, layouts, packing
from coins_jax.core.errors import UserError
from coins_jax.core.text.sentences import clean
from coins_jax.models import pretrained
from coins_jax.packing import Pair
from coins_jax.recursion import write
from coins_jax.training import LanguageLoss, pack_for_scoring

SMALL = "openai-community/gpt2"
IDS = np.array([5, 9, 2, 7, 200, 9, 31])


@jax.jit
def logits(model, ids):
    causal = jnp.tri(len(ids), dtype=bool)
    return model.logits(model(ids[None], jnp.arange(len(ids))[None], causal[None]))[0]


def loss_and_gradients(config, params, ids=IDS):
    rows = pack_for_scoring([[Pair(ids[:1], ids[1:])]], config)
    return jax.jit(jax.value_and_grad(lambda p: LanguageLoss(config)(p, rows, None).sum()))(params)


def test_logits_match_pytorch():
    reference = torch_gpt2()
    config, params = from_torch(reference)
    want = reference(torch.tensor(IDS[None])).logits[0].detach()
    for model in (config.bind(params), config.for_decoding(params)):
        got = logits(model, IDS)
        np.testing.assert_allclose(got[:, : config.vocab_size], want, rtol=0, atol=2e-5)
        assert not jax.nn.softmax(got)[:, config.vocab_size :].any()


def test_gradients_match_pytorch():
    reference = torch_gpt2()
    config, params = from_torch(reference)
    loss = reference(torch.tensor(IDS[None]), labels=torch.tensor(IDS[None])).loss
    loss.backward()
    want = config.from_tensors({n: p.grad.numpy() for n, p in reference.named_parameters()})
    want["token_table"][config.vocab_size :] = 0
    value, got = loss_and_gradients(config, params)
    assert value == pytest.approx(loss.item(), abs=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=2e-5), got, want)


def test_bfloat16_stays_close_and_gives_float32_gradients():
    reference = torch_gpt2()
    exact_loss, exact = loss_and_gradients(*from_torch(reference))
    loss, rounded = loss_and_gradients(*from_torch(reference, dtype="bfloat16"))
    assert loss != exact_loss
    assert loss == pytest.approx(float(exact_loss), rel=0.01)
    for got, want in zip(jax.tree.leaves(rounded), jax.tree.leaves(exact), strict=True):
        assert got.dtype == jnp.float32
        assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want)


def test_gelu_is_the_tanh_form():
    assert gpt2.gelu(jnp.float32(1)) == pytest.approx(0.841192, abs=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_queries_without_keys_stay_finite(dtype):
    config, params = from_torch(torch_gpt2(), dtype=dtype)
    mask = np.tri(4, dtype=bool) & np.array([False, False, True, True])

    def padded(params):
        model = config.bind(params)
        states = model(jnp.array([[0, 0, 5, 9]]), jnp.array([[0, 0, 0, 1]]), mask[None])
        values = model.logits(states)[0, :, : config.vocab_size]
        return values.sum(), values

    gradients, values = jax.jit(jax.grad(padded, has_aux=True))(params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((gradients, values)))
    if dtype == "float32":
        want = logits(config.bind(params), np.array([5, 9]))[-1, : config.vocab_size]
        np.testing.assert_allclose(values[-1], want, rtol=0, atol=1e-4)


def test_an_id_outside_the_table_is_refused():
    with pytest.raises(ValueError, match=r"id 50257 .* 50257 rows"):
        packing.pack([[Pair(np.array([1]), np.array([50257]))]], packing.Shape(4, 4), 50257)


@pytest.fixture
def folder(tmp_path):
    """A GPT-2 without the added tokens, saved by transformers in several shards."""
    described = json.loads(vocabulary().tokenizer.to_str())
    described["added_tokens"] = described["added_tokens"][:1]
    Tokenizer.from_str(json.dumps(described)).save(str(tmp_path / "tokenizer.json"))
    torch_gpt2(vocab_size=vocabulary().size - 7).save_pretrained(tmp_path, max_shard_size="100KB")
    return tmp_path


def test_a_folder_loads_and_its_table_grows_by_the_mean(folder):
    found, reference = pretrained.find(str(folder)), torch_gpt2(vocab_size=vocabulary().size - 7)
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert found.vocabulary.marks == vocabulary().marks
    got = logits(found.config.bind(found.params()), IDS)[:, : found.config.vocab_size]
    want = reference(torch.tensor(IDS[None])).logits[0].detach().numpy()
    np.testing.assert_allclose(got[:, :-7], want, atol=2e-5)
    np.testing.assert_allclose(got[:, -7:], np.tile(want.mean(1, keepdims=True), 7), atol=2e-5)


def test_vocab_and_merges_serve_as_the_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    vocabulary().tokenizer.model.save(str(folder))
    found = pretrained.find(str(folder)).vocabulary
    assert found.marks == vocabulary().marks
    assert found.encode("Ann ran.").tolist() == vocabulary().encode("Ann ran.").tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "model_type=bert, .* type gpt2, llama, qwen2$"),
        ({"vocab_size": 100}, "only 100 rows"),
    ],
)
def test_other_models_are_refused(folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        pretrained.find(str(folder))


def test_damaged_and_pickled_weights_are_refused(folder):
    shard = next(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(UserError, match="damaged weights"):
        pretrained.find(str(folder)).hash()
    (folder / "model.safetensors.index.json").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"no model\.safetensors"):
        pretrained.find(str(folder)).hash()


class TestRealWeights:
    @pytest.fixture(scope="class")
    @classmethod
    def real(cls):
        found = pretrained.find(SMALL)
        reference = transformers.GPT2LMHeadModel.from_pretrained(SMALL).eval()
        return found.config.for_decoding(found.params()), found.vocabulary, reference

    def test_logits_match_pytorch(self, real):
        model, words, reference = real
        text = "Zoë's café sold 3.50 pies, didn't it?"
        ids = words.encode(text)
        assert ids.tolist() == transformers.AutoTokenizer.from_pretrained(SMALL).encode(f" {text}")
        assert (words.marks.end, *words.marks.added) == tuple(range(50256, 50264))
        want = reference(torch.tensor(ids[None]).long()).logits[0].detach()
        np.testing.assert_allclose(logits(model, ids)[:, :50257], want, rtol=0, atol=1e-3)

    @given(st.text("ab sd't.1_>(é\u4e2d\U0001f600[SEP]", min_size=1).map(clean).filter(bool))
    def test_word_by_word_gives_the_tokens_of_the_whole_text(self, real, text):
        whole = real[1].tokenizer.encode(f" {text}", add_special_tokens=False)
        assert real[1].encode(text).tolist() == whole.ids

    def test_added_tokens_leave_the_loss_unchanged(self, real):
        model, words, reference = real
        ids = np.array(words.tokenizer.encode("who win this game?").ids)
        want = reference(torch.tensor(ids[None]), labels=torch.tensor(ids[None])).loss.item()
        got = -jax.nn.log_softmax(logits(model, ids))[np.arange(len(ids) - 1), ids[1:]].mean()
        assert got == pytest.approx(want, abs=1e-3)

    def test_greedy_decoding_matches_pytorch(self, real):
        model, words, reference = real
        ids = words.encode(
            "Ann baked a cake for the party, and when her friends came they said that"
        )
        want = reference.generate(torch.tensor(ids[None]).long(), max_new_tokens=8, do_sample=False)
        got = write(model, layouts.stack([ids]), words.marks, limit=8, beam=1, rules=False)
        assert got[0].tolist() == want[0, len(ids) :].tolist()
