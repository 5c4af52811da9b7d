"""Whole runs on other backbones and under adapters: what is stored, continued and exported."""

import json
import shutil

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from etils.epath import Path
from references import saved_backbone
from runs import arrays, flip_a_byte, read

import coins_jax
import erec_jax
from coins_jax import methods
from coins_jax.core.errors import UserError
from coins_jax.core.nn.work import Work, training_cost
from coins_jax.core.parallel import hosts
from coins_jax.core.workflow.stages import read_run_config
from coins_jax.models.llama import LlamaConfig

STORY = "Ann baked a cake. It smelled good. [MASK] Everyone asked for more."
QUESTION = {
    "premise": "Ann dropped the cup.",
    "choices": ["It broke.", "It sang."],
    "asks_for": "effect",
}


def coins_config(model, method="coins"):
    config = coins_jax.get_config("tiny", method=method)
    config.update(model=str(model), dtype="float32", adapters={"rank": 2})
    config.data.update(max_train=8, max_dev=2, max_test=2)
    config.limits.update(rules=8, sentence=6)
    config.annotator.epochs = 1
    return config


@pytest.fixture(scope="module")
def llama_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    coins_jax.train(coins_config(saved_backbone("llama", folder / "base")), folder / "run")
    return folder / "run"


def test_a_llama_has_dropout_only_if_asked_or_if_an_earlier_format_gave_it(llama_run, tmp_path):
    old = read(llama_run / "config.json")
    assert old["settings"]["dropout"] == 0.1
    assert old["architecture"]["dropout"] == old["identity"]["dropout"] == 0

    del old["settings"]["story_batches"], old["settings"]["attention_dropout"]
    shutil.copy(llama_run / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(old | {"format_version": 3}))
    assert methods.load(Path(tmp_path)).backbones.config.dropout == 0.1

    config = coins_config(llama_run.parent / "base")
    config.attention_dropout = 0.2
    with pytest.raises(UserError, match=r"dropout was 0\.0, now 0\.2"):
        coins_jax.train(config, llama_run)


@pytest.mark.parametrize("rank", [0, 16])
def test_the_estimated_cost_of_training_agrees_with_its_counted_products(rank):
    shapes, work = LlamaConfig(49_160, rank=rank).shapes, Work(100, 50)
    passes = work.training_flops(shapes) / work.forward_flops(shapes)
    assert training_cost(rank) == pytest.approx(passes, rel=0.05)


def test_checkpoints_hold_only_what_was_trained_and_name_the_base(llama_run):
    leaves = jax.tree.leaves_with_path(arrays(llama_run))
    assert {path[-1].key for path, _ in leaves} == {"down", "up", "token_table"}
    assert all(len(a) == 7 and a.any() for p, a in leaves if p[-1].key == "token_table")
    assert read(llama_run / "config.json")["base"]["model"] == str(llama_run.parent / "base")
    rule, sentence = methods.load(Path(llama_run)).models
    assert rule.token_table.get_value() is sentence.token_table.get_value()


def test_an_orbax_export_outlives_its_base_and_a_workdir_notices_a_changed_one(
    llama_run, command, tmp_path
):
    want, base = coins_jax.load(llama_run).complete(STORY), llama_run.parent / "base"
    command("coins", "export", f"--model={llama_run}", "--format=orbax", f"--output={tmp_path}/out")
    assert str(base) not in (tmp_path / "out/config.json").read_text()
    flip_a_byte(base / "model.safetensors")
    try:
        assert coins_jax.load(tmp_path / "out").complete(STORY) == want
        with pytest.raises(coins_jax.UserError, match="has changed since the adapters"):
            coins_jax.load(llama_run)
        later = coins_config("random")
        later.init_from = str(tmp_path / "out")
        assert next(iter(coins_jax.train(later, tmp_path / "later")["stages"])) == "base"
        later.adapters.rank = 4
        with pytest.raises(coins_jax.UserError, match=r"has adapters\.rank=2; set the same"):
            coins_jax.train(later, tmp_path / "other")
    finally:
        flip_a_byte(base / "model.safetensors")


def assert_exports_agree(workdir, command, folder):
    method = methods.load(Path(workdir))
    ids = np.array([5, 9, *method.vocabulary.marks.added, 31])
    inputs = ids[None], np.arange(len(ids))[None], np.tri(len(ids), dtype=bool)[None]
    model, size = method.backbones.config.bind(method.params("sentence")), method.vocabulary.size
    want = jax.jit(lambda model, *inputs: model.logits(model(*inputs)))(model, *inputs)[..., :size]
    loaders = {
        "huggingface": transformers.AutoModelForCausalLM,
        "peft": peft.AutoPeftModelForCausalLM,
    }
    for kind, loader in loaders.items():
        command(
            "coins", "export", f"--model={workdir}", f"--format={kind}", f"--output={folder / kind}"
        )
        theirs = loader.from_pretrained(str(folder / kind / "sentence"))
        np.testing.assert_allclose(theirs(torch.tensor(ids[None])).logits.detach(), want, atol=2e-4)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / kind / "sentence")
        assert tokenizer(" Ann ran 12.[SEP]").input_ids == [
            *method.vocabulary.encode("Ann ran 12."),
            ids[3],
        ]


def test_the_merged_and_the_peft_export_give_our_logits(llama_run, command, tmp_path):
    assert_exports_agree(llama_run, command, tmp_path)


@pytest.mark.parametrize("family", [pytest.param("gpt2", marks=pytest.mark.slow), "qwen2"])
def test_other_families_are_continued_and_exported(family, command, tmp_path, monkeypatch):
    config = coins_config(saved_backbone(family, tmp_path / "base"), method="gpt2")
    whole = coins_jax.train(config, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(coins_jax.core.errors.Stopped):
        patch.setattr(hosts, "must_stop", lambda: (tmp_path / "run/training").exists())
        coins_jax.train(config, tmp_path / "run")
    assert (tmp_path / "run/training/latest/1").exists()
    assert coins_jax.train(config, tmp_path / "run")["test"] == whole["test"]
    assert_exports_agree(tmp_path / "run", command, tmp_path)


def test_a_run_without_adapters_has_no_peft_export(tiny_run, command, tmp_path):
    flags = f"--model={tiny_run('coins').workdir}", "--format=peft", f"--output={tmp_path}/out"
    assert "use --format=huggingface" in command("coins", "export", *flags, status=1)


@pytest.mark.parametrize("method", ["erec", "bert"])
def test_erec_adapts_bert_and_trains_the_rest_in_full(method, command, tmp_path):
    config, workdir = erec_jax.get_config("tiny", method=method), tmp_path / "run"
    config.update(dtype="float32", adapters={"rank": 2})
    erec_jax.train(config, workdir)
    want = (model := erec_jax.load(workdir)).predict(QUESTION)
    assert model.predictor.params["encoder"]["layers"][0]["mlp_in"]["up"].any()
    if method == "erec":
        for stage in (tree["model"] for name, tree in arrays(workdir).items() if name != "vectors"):
            layer = stage["encoder"]["layers"]["1"]
            assert set(layer["mlp_in"]) == {"down", "up"} and layer["fusion"]["kernel"].any()
    kind = "orbax" if method == "erec" else "huggingface"
    command("erec", "export", f"--model={workdir}", f"--format={kind}", f"--output={tmp_path}/out")
    shutil.rmtree(workdir)
    if method == "erec":
        assert erec_jax.load(tmp_path / "out").predict(QUESTION) == want
        return
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(
        [QUESTION["premise"]] * 2, QUESTION["choices"], padding=True, return_tensors="pt"
    )
    theirs = transformers.AutoModelForMultipleChoice.from_pretrained(tmp_path / "out")
    got = theirs(**{name: array[None] for name, array in inputs.items()}).logits[0].detach()
    np.testing.assert_allclose(got, want["scores"], atol=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_a_config_of_an_earlier_format_reads_as_the_papers_recipe(copy_of, version):
    workdir = copy_of("coins")
    want, old = (read(workdir / "config.json") for _ in range(2))
    settings, data = old["settings"], old["settings"]["data"]
    del settings["recipe"], settings["choice"], data["max_glucose"], data["sample_size"]
    del settings["story_batches"], settings["attention_dropout"]
    if version == 1:
        del settings["adapters"], old["architecture"]["family"]
    (workdir / "config.json").write_text(json.dumps(old | {"format_version": version}))
    found = read_run_config(Path(workdir))
    assert found["settings"].pop("choice").keys() == want["settings"].pop("choice").keys()
    want["settings"]["recipe"] = "paper"
    assert found == want
