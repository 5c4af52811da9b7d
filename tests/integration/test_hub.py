"""Models as the hub's cache and people's folders hold them."""

import json

import huggingface_hub
import numpy as np
import pytest
import transformers
from references import torch_gpt2, vocabulary

from coins_jax.core.errors import UserError
from coins_jax.models import pretrained
from erec_jax.models import pretrained as encoders

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    """Two revisions, as `hf download` leaves them: in shards, and with no note of absent files."""
    repository = tmp_path / "models--someone--story"
    (repository / "refs").mkdir(parents=True)
    for seed, (revision, commit) in enumerate(COMMITS.items()):
        (repository / "refs" / revision).write_text(commit)
        torch_gpt2(seed).save_pretrained(repository / "snapshots" / commit, max_shard_size="100KB")
        vocabulary().tokenizer.model.save(str(repository / "snapshots" / commit))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(("name", "seed"), [("", 0), ("@v1", 1), ("@" + COMMITS["v1"], 1)])
def test_a_sharded_revision_loads_offline(offline_cache, name, seed):
    found = pretrained.find(f"someone/story{name}")
    want = torch_gpt2(seed).transformer.wpe.weight.detach()
    np.testing.assert_array_equal(found.params()["position_table"], want)
    assert found.reference["revision"] == list(COMMITS.values())[seed]


def test_a_revision_that_is_not_there_is_one_line(offline_cache):
    with pytest.raises(UserError, match="hub did not serve it"):
        pretrained.find("someone/story@v2")


def test_a_config_that_leaves_keys_out_means_what_it_means_to_transformers(tmp_path):
    vocabulary().tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_embd": 24}))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    ours = pretrained.find(str(tmp_path)).config
    assert (ours.epsilon, ours.layers, ours.heads, ours.window, ours.inner_width) == (
        *(theirs.layer_norm_epsilon, theirs.n_layer, theirs.n_head, theirs.n_positions),
        4 * 24,
    )
    assert transformers.BertConfig().to_dict().items() >= encoders.DEFAULTS.items()


def test_a_roberta_with_only_vocab_and_merges_reads_text_alike(tmp_path):
    for name in ("config.json", "vocab.json", "merges.txt"):
        (tmp_path / name).symlink_to(
            huggingface_hub.hf_hub_download("FacebookAI/roberta-base", name)
        )
    got, want = (
        encoders.find(name).vocabulary for name in (str(tmp_path), "FacebookAI/roberta-base")
    )
    texts = ["Zoë  dropped the cup <mask>.", " It broke!"]
    for mine, theirs in zip(got.encode(texts), want.encode(texts), strict=True):
        assert (mine.ids, mine.offsets) == (theirs.ids, theirs.offsets)
    assert (got.cls, got.mask, got.middle) == (want.cls, want.mask, want.middle)
